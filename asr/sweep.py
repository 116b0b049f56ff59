"""Train a grid of overrides, seeds or folds, and compare the results."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from asr.support import cli


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("sweep", __doc__)
    parser.add_argument(
        "--grid",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY.PATH=A,B",
        help="the values to try for each key, parted by commas",
    )
    parser.add_argument("--seeds", nargs="+", type=cli.at_least(0), default=[], metavar="SEED")
    parser.add_argument("--folds", type=cli.at_least(2), metavar="K", help="split by speaker")
    parser.add_argument(
        "--final", action="store_true", help="then train the winner on train and validation"
    )
    cli.add_output_flags(parser, "default: runs/<config name>-sweep")
    cli.add_rank_flags(parser)
    args = parser.parse_args(argv)

    from asr.sweeps.grid import make_trials
    from asr.sweeps.runner import Sweep

    folder = args.output or Path("runs") / f"{Path(args.config).stem}-sweep"
    trials = make_trials(args.grid, args.seeds, args.folds)
    sweep = Sweep(folder, args.config, args.override, _rank_flags(args), args.overwrite)
    return sweep.run(trials, args.final)


def _rank_flags(args: argparse.Namespace) -> list[str]:
    names = ("world_size", "dist_url", "dist_backend", "timeout")
    flags = [f"--{name}={getattr(args, name)}" for name in names if getattr(args, name)]
    return [*flags, "--disable_cuda"] if args.disable_cuda else flags


if __name__ == "__main__":
    cli.run(main)
