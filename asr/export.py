"""Export a run for another runtime, and check the export in that runtime."""

import argparse
from pathlib import Path

from asr.runs.folder import RunFolder
from asr.runs.outputs import check_outputs
from asr.support import cli, flags
from asr.support.errors import InputError
from asr.support.log import log

_FILES = {
    "onnx": "model.onnx model.json text.json tokens.txt tokens.model lexicon.txt lm.arpa",
    "sherpa": "model.onnx encoder.onnx decoder.onnx joiner.onnx tokens.txt",
    "transformers": (
        "model.safetensors config.json vocab.json tokenizer.json tokenizer_config.json README.md"
    ),
}
_FLAGS = (
    flags.output_format(list(_FILES)),
    flags.output("the folder to write (default: `export` or `export-FORMAT` in the run)"),
    flags.switch("--int8", "quantise an ONNX model's weights to 8 bits"),
    flags.DATA,
    flags.one_of(
        flags.CHUNK_SECONDS,
        flags.switch("--offline", "export a streaming model for whole utterances"),
    ),
)


def main(argv: list[str] | None = None) -> int:
    parser = cli.run_parser("export", __doc__, *_FLAGS)
    args = cli.parse_for_run(parser, argv)
    if args.int8 and args.format == "transformers":
        parser.error("--int8 is for the formats onnx and sherpa")
    output = args.output or RunFolder(args.run["path"]).export(args.format)
    _check_output(output, args)

    from asr.exports.base import SourceRun
    from asr.exports.job import Speech, export
    from asr.runs.run import Run

    run = Run.open(**args.run)
    if (name := run.config.model.get("name")) and output.resolve() == Path(str(name)).resolve():
        raise InputError(
            f"{output} holds the model that this run began from. Choose another --output."
        )
    source = SourceRun(run, not args.load_last, args.chunk_seconds, args.offline)
    try:
        speech = Speech(source)
    except InputError as error:  # A run need not have its corpus.
        if args.data:
            raise
        speech = None
        if args.int8:
            log.warning(f"What int8 costs is not measured. Give speech as --data, since: {error}")
    print(export(source, args.format, args.int8, output, speech, args.overwrite))
    return 0


def _check_output(output: Path, args: argparse.Namespace) -> None:
    is_the_run = output.resolve() == args.run["path"].resolve()
    if RunFolder(output).holds_a_run() and not (is_the_run and args.format == "onnx"):
        raise InputError(f"{output} holds a run. Give another folder as --output.")
    if args.format != "onnx" and RunFolder(output).tokenizer.exists():
        raise InputError(
            f"{output} holds an export of ours, whose files this format's would replace. Give "
            "another folder as --output."
        )
    names = _FILES[args.format].split()[: 2 if is_the_run else None]  # A run has the rest already.
    check_outputs([output / name for name in names], args.overwrite, args.inputs)


if __name__ == "__main__":
    cli.run(main)
