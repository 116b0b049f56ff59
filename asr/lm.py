"""Estimate an n-gram language model from a config's training text."""

from collections.abc import Sequence
from pathlib import Path

from asr.support import cli
from asr.support.files import refuse_to_replace, write_output


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("lm", __doc__)
    parser.add_argument("--output", type=Path, required=True, help="the ARPA file to write")
    parser.add_argument(
        "--order", type=int, choices=range(1, 7), help="default: decode.lm_order, else 3"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a file that exists")
    args = parser.parse_args(argv)
    refuse_to_replace([args.output], args.overwrite)

    from asr.data.dataset import Data
    from asr.decoding.lm.estimate import estimate_arpa
    from asr.system.config import load_config

    config = load_config(args.config, args.override)
    order = args.order or config.decode.lm_order or 3
    write_output(args.output, estimate_arpa(Data(config.data, config.seed).texts(), order))
    print(f"Wrote a {order}-gram model to {args.output}.")
    return 0


if __name__ == "__main__":
    cli.run(main)
