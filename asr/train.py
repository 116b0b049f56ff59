"""Train a speech recogniser on one or more ranks."""

import argparse
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from asr import cli


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    args = _parser().parse_args(argv)

    from asr.config import load_config

    config = load_config(args.config, args.override)

    from asr.engine.cluster import Cluster
    from asr.engine.launcher import launch
    from asr.engine.training import TrainingJob

    cluster = Cluster.from_flags(args)
    job = TrainingJob(
        config,
        Path(args.checkpoint_path or Path("runs") / Path(args.config).stem),
        # A launcher that restarts its ranks passes them the flags of the first attempt.
        mode="resume" if cluster.restarts else args.mode,
        last_epoch=None if cluster.restarts else args.last_epoch,
        profile=args.profile,
        continue_command=_continue_command(argv),
    )
    return launch(job, cluster)


def _parser() -> argparse.ArgumentParser:
    parser = cli.make_parser("train", __doc__)
    parser.add_argument("--checkpoint_path", help="the run folder (default: runs/<config name>)")
    parser.set_defaults(mode="new")
    modes = parser.add_mutually_exclusive_group()
    for mode, meaning in [
        ("restore", "continue from the run folder's newest whole checkpoint"),
        ("resume", "continue if there is a checkpoint, else start afresh"),
        ("overwrite", "start afresh, and move the folder's run into its set-aside folder"),
    ]:
        modes.add_argument(f"--{mode}", dest="mode", action="store_const", const=mode, help=meaning)
    parser.add_argument(
        "--last_epoch", type=cli.at_least(0), metavar="N",
        help="with --restore, continue after epoch N",
    )  # fmt: skip
    parser.add_argument(
        "--profile", type=_step_range, metavar="FIRST:LAST",
        help="write a Chrome trace of these updates, counted from 1, for each rank",
    )  # fmt: skip
    cli.add_rank_flags(parser)
    return parser


def _step_range(text: str) -> tuple[int, int]:
    first, _, last = text.partition(":")
    if not (first.isdigit() and last.isdigit() and int(first) <= int(last) and int(last)):
        raise argparse.ArgumentTypeError(f"write two updates in order, such as 10:15, not {text}")
    return max(int(first), 1), int(last)


def _continue_command(argv: list[str]) -> str:
    dropped = ("--restore", "--resume", "--overwrite", "--last_epoch")
    kept = [
        word
        for before, word in zip(["", *argv], argv)
        if word.partition("=")[0] not in dropped and before != "--last_epoch"
    ]
    return shlex.join([sys.executable, "-m", "asr.train", *kept, "--restore"])


if __name__ == "__main__":
    cli.run(main)
