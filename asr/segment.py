"""Cut long recordings and their texts into utterances to train on."""

from asr.support import cli, flags
from asr.support.errors import InputError


def main(argv: list[str] | None = None) -> int:
    parser = cli.run_parser("segment", __doc__, flags.TEXT, flags.manifest(min_score=0.2))
    args = cli.parse_for_run(parser, argv)

    from asr.curation.manifest_job import ManifestOptions
    from asr.curation.segmenting import SegmentJob
    from asr.distributed.launcher import launch_command
    from asr.inference.recordings import find_files
    from asr.runs.run import Run

    if args.text and len(find_files(args.files)) > 1:
        raise InputError("--text is for one recording. For more, put a .txt file beside each.")
    run, options = Run.open(**args.run), cli.options(ManifestOptions, args)
    return launch_command(SegmentJob(run, options, args.text), args)


if __name__ == "__main__":
    cli.run(main)
