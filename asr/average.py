"""Average a run's kept checkpoints, or blend it with its starting weights or other runs."""

import argparse
import functools
from pathlib import Path

from asr.runs.folder import RunFolder
from asr.support import cli, flags
from asr.support.flags import at_least, option

_FLAGS = (
    option("--checkpoint_path", "the run folder", Path, required=True),
    flags.one_of(
        option("--last", "average the last N checkpoints (default: all)", at_least(2), metavar="N"),
        flags.switch("--start", "blend the run with the weights that it started from"),
        option("--with", "blend it with the mean of these", Path, [], nargs="+", metavar="RUN"),
    ),
    flags.output("the new run folder (default: `average` or `blend` in the run folder)"),
    flags.section(
        "blending",
        flags.one_of(
            option("--share", "the run's own share (default: the best on validation)", float),
            flags.KEEP,
        ),
        flags.OVERRIDE,
        flags.TRUST_CODE,
    ),
    flags.RANKS,
)


def main(argv: list[str] | None = None) -> int:
    parser = cli.make_parser("average", __doc__, *_FLAGS)
    args = parser.parse_args(argv)
    if args.share is not None and not 0 <= args.share <= 1:
        parser.error("--share must be from 0 to 1")
    if args.start or vars(args)["with"]:
        return _blend(args)
    if args.share is not None or args.keep or args.override:
        parser.error("--share, --keep and --override are for a blend. Add --start or --with")

    from asr.runs.derived import average_run

    output = args.output or RunFolder(args.checkpoint_path).average
    used = average_run(args.checkpoint_path, output, args.last, args.overwrite)
    print(f"Averaged {len(used)} checkpoints, {used[-1].name} to {used[0].name}, into {output}.")
    return 0


def _blend(args: argparse.Namespace) -> int:
    from asr.data.corpus.splits import EVERYTHING
    from asr.distributed.launcher import launch_command
    from asr.evaluation.blending import BlendOptions, blend
    from asr.runs.run import Run

    open_run = functools.partial(Run.open, trust_code=args.trust_code)
    run = open_run(args.checkpoint_path, args.override)
    others, kept = list(map(open_run, vars(args)["with"])), None
    if args.keep:  # It may be in another language than the run's.
        kept = open_run(run.folder.path, ["data.text.language=null"], data=args.keep), EVERYTHING
    args.output = args.output or run.folder.blend
    job = functools.partial(blend, run, others, kept, cli.options(BlendOptions, args))
    return launch_command(job, args)


if __name__ == "__main__":
    cli.run(main)
