"""Make the best recogniser for a corpus that this machine can, in a given time."""

import shlex
import sys

from asr.support import cli, defaults, flags
from asr.support.flags import option

_FLAGS = (
    option("data", "recordings with their transcripts, in any layout", metavar="DATA"),
    flags.output("the run folder to write", required=True, metavar="RUN"),
    option("--minutes", "the time to spend, without downloads", float, defaults.ADAPTING_MINUTES),
    option("--language", "the speech's, such as cs (default: the corpus's column, else detected)"),
    option(
        "--models",
        "Hugging Face names or folders to try (default: those that could know the language)",
        default=[],
        nargs="+",
        metavar="NAME",
    ),
    flags.KEEP,
    flags.OVERRIDE,
    flags.ranks("one for each GPU"),
)


def main(argv: list[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    args = cli.make_parser("adapt", __doc__, *_FLAGS).parse_args(argv)

    from asr.adaptation.job import adapt, default_world_size
    from asr.adaptation.request import Request
    from asr.distributed.cluster import Cluster
    from asr.distributed.group import Stopped

    request = Request.of(
        args.data, args.language, args.minutes, args.models, args.keep, args.override
    )
    args.world_size = args.world_size or default_world_size(args.disable_cuda)
    kept = [word for word in argv if word != "--overwrite"]
    command = shlex.join([sys.executable, "-m", "asr.adapt", *kept])
    try:
        result = adapt(
            request, args.output, args.overwrite, Cluster.from_flags(args, True), command
        )
    except Stopped as stopped:
        return stopped.status
    print(result.verdict)
    return 0


if __name__ == "__main__":
    cli.run(main)
