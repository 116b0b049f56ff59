"""Train a grid of overrides, seeds or folds, and compare the results."""

import argparse
from pathlib import Path

from asr.support import cli, flags
from asr.support.flags import at_least, option

_FLAGS = (
    flags.CONFIG,
    option(
        "--grid",
        "the values to try for each key, separated by commas",
        default=[],
        nargs="+",
        action="extend",
        metavar="KEY.PATH=A,B",
    ),
    option("--seeds", "train with each of these seeds", at_least(0), [], nargs="+", metavar="SEED"),
    option("--folds", "cross-validate on K folds, split by speaker", at_least(2), metavar="K"),
    flags.switch("--final", "then train the winner on the training and validation splits"),
    flags.output("the folder for the runs (default: runs/<config name>-sweep)"),
    flags.RANKS,
)


def main(argv: list[str] | None = None) -> int:
    args = cli.make_parser("sweep", __doc__, *_FLAGS).parse_args(argv)

    from asr.sweeps.grid import make_trials
    from asr.sweeps.runner import Sweep

    folder = args.output or Path("runs") / f"{Path(args.config).stem}-sweep"
    trials = make_trials(args.grid, args.seeds, args.folds)
    sweep = Sweep(folder, args.config, args.override, _rank_flags(args), args.overwrite)
    return sweep.run(trials, args.final)


def _rank_flags(args: argparse.Namespace) -> list[str]:
    names = ("world_size", "dist_url", "dist_backend", "timeout")
    words = [f"--{name}={getattr(args, name)}" for name in names if getattr(args, name)]
    return [*words, "--disable_cuda"] if args.disable_cuda else words


if __name__ == "__main__":
    cli.run(main)
