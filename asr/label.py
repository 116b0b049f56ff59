"""Turn audio without text into a manifest of the speech that a run transcribes with confidence."""

from collections.abc import Sequence

from asr.support import cli


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("label", __doc__, config=False)
    cli.add_run_flags(parser)
    cli.add_manifest_flags(parser, min_score=0.5)
    cli.add_beam_flags(parser)
    args = cli.parse_with_files(parser, argv)
    folder, beam = cli.used_run(parser, args), cli.wants_beam(parser, args)

    from asr.curation.labelling import LabelJob
    from asr.curation.manifest_job import ManifestOptions
    from asr.distributed.cluster import Cluster
    from asr.distributed.launcher import launch

    args.override += cli.beam_overrides(args)
    options = ManifestOptions.from_flags(folder, args, beam)
    return launch(LabelJob(options, args.hotwords), Cluster.from_flags(args))


if __name__ == "__main__":
    cli.run(main)
