"""What the commands share: their common flags, and how they end.

Nothing heavy is imported here, so that `--help` answers at once.
"""

import argparse
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from asr.errors import InputError, RunError
from asr.reporting.log import log_to_console


def run(main: Callable[[], int]) -> NoReturn:
    """Exit with 0 when done, 2 for wrong input, 1 for other failures, 128 + signal if stopped."""
    log_to_console()
    try:
        status = main()
    except (InputError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        status = 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    sys.exit(status)


def make_parser(name: str, description: str | None, config: bool = True) -> argparse.ArgumentParser:
    """A parser with `--config`, required or not, and `--override`."""
    parser = argparse.ArgumentParser(f"asr {name}", description=description, allow_abbrev=False)
    parser.add_argument(
        "--config", required=config, help="a JSON or YAML file, or a bundled recipe such as digits"
    )
    parser.add_argument(
        "--override", nargs="+", action="extend", default=[], metavar="KEY.PATH=VALUE",
        help="change settings; each value is read as JSON, else as text",
    )  # fmt: skip
    return parser


def add_rank_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("ranks")
    group.add_argument(
        "--world_size", type=at_least(1), help="ranks to start: 1, or what torchrun or srun says"
    )
    group.add_argument("--disable_cuda", action="store_true", help="run on the CPU")
    group.add_argument("--dist_url", help="where ranks meet; by default a free loopback port")
    group.add_argument("--dist_backend", help="by default nccl on GPUs and gloo on CPUs")
    group.add_argument(
        "--timeout", type=at_least(1, float), default=600, metavar="SECONDS",
        help="stop the job when no rank gets on for this long (default: %(default)s)",
    )  # fmt: skip


def at_least(lowest: int, kind: Callable[[str], float] = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (value := kind(text)) >= lowest:
            raise argparse.ArgumentTypeError(f"must be {lowest} or more, not {text}")
        return value

    return number
