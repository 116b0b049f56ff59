"""Export a run to ONNX, and check the export against PyTorch."""

from collections.abc import Sequence
from pathlib import Path

from asr.support import cli
from asr.support.files import refuse_to_replace


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("export", __doc__, config=False)
    cli.add_run_flags(parser)
    parser.add_argument("--output", type=Path, help="a folder (default: the run's `export`)")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export")
    args = parser.parse_args(argv)
    folder = cli.used_run(parser, args)
    output = args.output or folder / "export"
    names = ["model.onnx", "model.json"]
    if output.resolve() != folder.resolve():  # The run folder has the rest already.
        names += ["text.json", "tokens.txt", "tokens.model", "lexicon.txt", "lm.arpa"]
    refuse_to_replace([output / name for name in names], args.overwrite)

    from asr.inference.exporting import export
    from asr.inference.trained import load_system
    from asr.runs.trust import open_config

    config = open_config(folder, args.config, args.override, args.trust_code)
    error = export(*load_system(folder, config, best=not args.load_last), config, folder, output)
    print(f"Wrote {output / 'model.onnx'}. In onnxruntime it is within {error:.1e} of PyTorch.")
    return 0


if __name__ == "__main__":
    cli.run(main)
