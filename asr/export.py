"""Export a run for another runtime, and check the export in that runtime."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from asr.runs.layout import holds_a_run
from asr.runs.outputs import check_outputs
from asr.support import cli
from asr.support.errors import InputError
from asr.support.log import log

_FILES = {
    "onnx": "model.onnx model.json text.json tokens.txt tokens.model lexicon.txt lm.arpa",
    "sherpa": "model.onnx tokens.txt",
    "transformers": "model.safetensors config.json vocab.json tokenizer_config.json README.md",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("export", __doc__, config=False)
    cli.add_run_flags(parser)
    parser.add_argument(
        "--format", type=str.lower, choices=_FILES, default="onnx", help="default: %(default)s"
    )
    parser.add_argument(
        "--output", type=Path, help="a folder (default: the run's `export` or `export-FORMAT`)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export")
    parser.add_argument("--int8", action="store_true", help="keep ONNX weights in 8 bits")
    parser.add_argument(
        "--data", metavar="PATH", help="speech to check it on (default: the validation split)"
    )
    context = parser.add_mutually_exclusive_group()
    cli.add_chunk_flag(context, "of a streaming model's chunks (default: 0.64)")
    context.add_argument(
        "--offline", action="store_true", help="export a streaming model for whole utterances"
    )
    args = parser.parse_args(argv)
    folder = cli.used_run(parser, args)
    if args.int8 and args.format == "transformers":
        parser.error("--int8 is for the formats onnx and sherpa")
    output = args.output or folder / (
        "export" if args.format == "onnx" else f"export-{args.format}"
    )
    _check_output(output, folder, args)

    import torch

    from asr.config.load import overrides_for_other_data
    from asr.data.corpus.splits import EVERYTHING
    from asr.exports.base import SourceRun
    from asr.exports.job import export
    from asr.exports.speech import Speech
    from asr.inference.trained import load_system
    from asr.runs.decoding import tuned
    from asr.runs.trust import open_config
    from asr.runs.weights import fingerprint
    from asr.system.streaming import hear_in_chunks

    config = open_config(folder, args.config, args.override, args.trust_code)
    if (name := config.model.get("name")) and output.resolve() == Path(str(name)).resolve():
        raise InputError(
            f"{output} holds the model that this run began from. Choose another --output."
        )
    as_tuned = tuned.applied(config, folder, args.override)
    system, preprocessor = load_system(folder, config, best=not args.load_last)
    system.place_on(torch.device("cpu"))
    streams = args.chunk_seconds is not None or bool(system.model.chunking and not args.offline)
    if streams:
        hear_in_chunks(system.model, args.chunk_seconds)
    source = SourceRun(
        folder,
        as_tuned or config,
        system,
        preprocessor,
        fingerprint(system.state_dict()),
        bool(as_tuned),
        args.chunk_seconds,
        streams,
    )
    overrides = (overrides_for_other_data(args.data) if args.data else []) + args.override
    try:
        reading = open_config(folder, args.config, overrides, args.trust_code, reads_data=True)
        speech = Speech(source, reading, EVERYTHING if args.data else None)
    except InputError as error:  # A run need not have its corpus.
        if args.data:
            raise
        speech = None
        if args.int8:
            log.warning(f"What int8 costs is not measured. Give speech as --data, since: {error}")
    print(export(source, args.format, args.int8, output, speech, args.overwrite))
    return 0


def _check_output(output: Path, run: Path, args: argparse.Namespace) -> None:
    names, is_the_run = _FILES[args.format].split(), output.resolve() == run.resolve()
    if holds_a_run(output) and not (is_the_run and args.format == "onnx"):
        raise InputError(f"{output} holds a run. Give another folder as --output.")
    if args.format != "onnx" and (output / "text.json").exists():
        raise InputError(
            f"{output} holds an export of ours, whose files this format's would replace. Give "
            "another folder as --output."
        )
    if is_the_run:  # The run folder has the rest already.
        names = names[:2]
    check_outputs([output / name for name in names], args.overwrite, cli.named_files(args))


if __name__ == "__main__":
    cli.run(main)
