"""Cut long recordings and their texts into utterances to train on."""

from collections.abc import Sequence
from pathlib import Path

from asr.support import cli
from asr.support.errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("segment", __doc__, config=False)
    cli.add_run_flags(parser)
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="one recording's text or subtitles; by default the file of its name beside each",
    )
    cli.add_manifest_flags(parser, min_score=0.2)
    args = cli.parse_with_files(parser, argv)
    folder = cli.used_run(parser, args)

    from asr.curation.manifest_job import ManifestOptions
    from asr.curation.segmenting import SegmentJob
    from asr.distributed.cluster import Cluster
    from asr.distributed.launcher import launch
    from asr.inference.recordings import find_files

    if args.text and len(find_files(args.files)) > 1:
        raise InputError("--text is for one recording. For more, put a .txt file beside each.")
    options = ManifestOptions.from_flags(folder, args, beam=False)
    return launch(SegmentJob(options, args.text), Cluster.from_flags(args))


if __name__ == "__main__":
    cli.run(main)
