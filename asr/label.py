"""Turn audio without text into a manifest of the speech that a run transcribes with confidence."""

from collections.abc import Sequence

from asr.support import cli


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.run_parser("label", __doc__)
    cli.add_manifest_flags(parser, min_score=0.5)
    cli.add_beam_flags(parser)
    args = cli.parse_for_run(parser, argv)

    from asr.curation.labelling import LabelJob
    from asr.curation.manifest_job import ManifestOptions
    from asr.distributed.launcher import launch_command
    from asr.runs.run import Run

    return launch_command(LabelJob(Run.open(**args.run), cli.options(ManifestOptions, args)), args)


if __name__ == "__main__":
    cli.run(main)
