"""Train a speech recogniser on one or more ranks."""

import argparse
import functools
import shlex
import sys
import tempfile
from pathlib import Path

from asr.support import cli, flags
from asr.support.flags import at_least, option, switch

_DRY_RUN = [
    "optim.max_steps=3",
    "evaluation.max_batches=2",
    "evaluation.test_sets=[]",
    "log.wandb=null",
]


def _step_range(text: str) -> tuple[int, int]:
    first, _, last = text.partition(":")
    if not (first.isdigit() and last.isdigit() and int(first) <= int(last) and int(last)):
        raise argparse.ArgumentTypeError(f"write two updates in order, such as 10:15, not {text}")
    return max(int(first), 1), int(last)


_mode = functools.partial(switch, action="store_const", dest="mode", default="new")
_FLAGS = (
    flags.CONFIG,
    flags.RUN_FOLDER,
    flags.one_of(
        _mode("--restore", "continue from the newest complete checkpoint", const="restore"),
        _mode("--resume", "continue if there is a checkpoint, else start afresh", const="resume"),
        _mode("--overwrite", "start afresh, and move the old run to set-aside", const="overwrite"),
    ),
    option("--last_epoch", "with --restore, continue after epoch N", at_least(0), metavar="N"),
    option("--init_from", "start from this run's weights, wherever they fit", Path, metavar="RUN"),
    option("--seed", "use this seed instead of the config's", at_least(0)),
    flags.RANKS,
    flags.section(
        "debugging",
        switch("--dry_run", "run a few updates, a validation and a save, and keep nothing"),
        option("--overfit", "train and validate on N batches", at_least(1), metavar="N"),
        switch("--detect_anomaly", "stop at the first NaN in a backward pass, and show its origin"),
        switch("--deterministic", "allow only PyTorch's deterministic algorithms"),
        option(
            "--profile",
            "write a Chrome trace of these updates, counted from 1, for each rank",
            _step_range,
            metavar="FIRST:LAST",
        ),
    ),
)


def main(argv: list[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    args = cli.make_parser("train", __doc__, *_FLAGS).parse_args(argv)
    if not args.dry_run:
        return _train(args, argv, cli.run_folder(args.checkpoint_path, args.config))
    args.mode, args.last_epoch, args.override = "new", None, args.override + _DRY_RUN
    with tempfile.TemporaryDirectory(prefix="asr-dry-run-") as scratch:
        if (status := _train(args, argv, Path(scratch))) == 0:
            print("The dry run trained, validated and saved. Its folder is removed.")
    return status


def _train(args: argparse.Namespace, argv: list[str], folder: Path) -> int:
    from asr.config.load import as_overrides
    from asr.runs.run import Run, load_config

    settings = {
        "seed": args.seed,
        "debug.overfit": args.overfit,
        "debug.detect_anomaly": args.detect_anomaly or None,
        "debug.deterministic": args.deterministic or None,
    }
    overrides = as_overrides({key: value for key, value in settings.items() if value is not None})
    config = load_config(args.config, args.override + overrides)

    from asr.distributed.launcher import launch_command
    from asr.training.job import train
    from asr.training.start import TrainingOptions

    args.command = shlex.join([sys.executable, "-m", "asr.train", *argv])
    args.continue_command = _continue_command(argv)
    options = cli.options(TrainingOptions, args)
    job = functools.partial(train, Run(folder, config), options, ())
    return launch_command(job, args, trains=True)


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
