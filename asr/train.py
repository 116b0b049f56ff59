"""Train a speech recogniser on one or more ranks."""

import argparse
import functools
import json
import shlex
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from asr.support import cli

_DRY_RUN = [
    "optim.max_steps=3",
    "evaluation.max_batches=2",
    "evaluation.test_sets=[]",
    "log.wandb=null",
]


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    args = _parser().parse_args(argv)
    if not args.dry_run:
        return _train(args, argv, cli.run_folder(args.checkpoint_path, args.config))
    args.mode, args.last_epoch, args.override = "new", None, args.override + _DRY_RUN
    with tempfile.TemporaryDirectory(prefix="asr-dry-run-") as scratch:
        if (status := _train(args, argv, Path(scratch))) == 0:
            print("The dry run trained, validated and saved. Its folder is removed.")
    return status


def _train(args: argparse.Namespace, argv: list[str], folder: Path) -> int:
    from asr.runs.run import Run, load_config

    flags = {
        "seed": args.seed,
        "debug.overfit": args.overfit,
        "debug.detect_anomaly": args.detect_anomaly,
        "debug.deterministic": args.deterministic,
    }
    overrides = [f"{key}={json.dumps(value)}" for key, value in flags.items() if value is not None]
    config = load_config(args.config, args.override + overrides)

    from asr.distributed.launcher import launch_command
    from asr.training.job import train
    from asr.training.start import TrainingOptions

    args.command = shlex.join([sys.executable, "-m", "asr.train", *argv])
    args.continue_command = _continue_command(argv)
    options = cli.options(TrainingOptions, args)
    job = functools.partial(train, Run(folder, config), options, ())
    return launch_command(job, args, trains=True)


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
        "--last_epoch",
        type=cli.at_least(0),
        metavar="N",
        help="with --restore, continue after epoch N",
    )
    parser.add_argument(
        "--init_from", type=Path, metavar="RUN", help="start from what fits of this run's weights"
    )
    parser.add_argument("--seed", type=cli.at_least(0), help="in place of the config's")
    cli.add_rank_flags(parser)
    debugging = parser.add_argument_group("debugging")
    debugging.add_argument(
        "--dry_run", action="store_true", help="a few steps, a validation and a save, kept nowhere"
    )
    debugging.add_argument(
        "--overfit", type=cli.at_least(1), metavar="N", help="train and validate on N batches"
    )
    for flag, meaning in [
        ("--detect_anomaly", "stop at the first NaN in a backward pass, and show where it arose"),
        ("--deterministic", "allow only PyTorch's deterministic algorithms"),
    ]:
        debugging.add_argument(flag, action="store_true", default=None, help=meaning)
    debugging.add_argument(
        "--profile",
        type=_step_range,
        metavar="FIRST:LAST",
        help="write a Chrome trace of these updates, counted from 1, for each rank",
    )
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
