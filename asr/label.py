"""Turn audio without text into a manifest of the speech that a run transcribes with confidence."""

from asr.support import cli, flags


def main(argv: list[str] | None = None) -> int:
    parser = cli.run_parser("label", __doc__, flags.manifest(min_score=0.5), flags.beam_search())
    args = cli.parse_for_run(parser, argv)

    from asr.curation.labelling import LabelJob
    from asr.curation.manifest_job import ManifestOptions
    from asr.distributed.launcher import launch_command
    from asr.runs.run import Run

    return launch_command(LabelJob(Run.open(**args.run), cli.options(ManifestOptions, args)), args)


if __name__ == "__main__":
    cli.run(main)
