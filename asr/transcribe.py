"""Transcribe recordings of any length, or live speech, with a trained run."""

import argparse

from asr.runs.outputs import check_outputs
from asr.support import cli, defaults, flags
from asr.support.errors import InputError

_FLAGS = (
    flags.recordings("text", "json", "srt", "vtt", "ctm"),
    flags.beam_search(),
    flags.section(
        "live speech",
        flags.switch("--stream", "transcribe FILE as it arrives; - is standard input"),
        flags.CHUNK_SECONDS,
        flags.PAUSE_SECONDS,
        flags.option(
            "--sample_rate",
            "the rate of raw input, which is 16-bit, little-endian and mono (default: the model's)",
            flags.at_least(1000),
            metavar="HZ",
        ),
    ),
)


def main(argv: list[str] | None = None) -> int:
    parser = cli.run_parser("transcribe", __doc__, *_FLAGS)
    args = cli.parse_for_run(parser, argv)
    _check_stream_flags(parser, args)
    if args.stream:
        return _stream(args)

    from asr.inference.recognizer import Recognizer
    from asr.inference.recordings import find_files
    from asr.reporting.delivery import Delivery, TranscribedFile

    style = cli.options(defaults.SubtitleStyle, args)
    delivery = Delivery(find_files(args.files), args.format, args.output, style)
    check_outputs(delivery.targets, args.overwrite, args.inputs)
    recognizer = Recognizer.from_flags(args)
    with recognizer.dedicated():
        results = recognizer.transcribe_many(delivery.paths, hotwords=args.hotwords)
        return delivery.send(
            result if isinstance(result, InputError) else TranscribedFile(path, result)
            for path, result in zip(delivery.paths, results)
        )


def _check_stream_flags(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if not args.stream:
        if "-" in args.files:
            parser.error("standard input is read as a stream. Add --stream")
        for name in ("chunk_seconds", "pause_seconds", "sample_rate"):
            if getattr(args, name) is not None:
                parser.error(f"--{name} is for a stream. Add --stream")
    elif len(args.files) > 1:
        parser.error("--stream takes one recording, or - for standard input")
    elif args.format not in ("text", "json") or args.output or args.window_seconds or args.vad:
        parser.error(
            "--stream prints text or json, and takes no --output, --window_seconds or --vad"
        )


def _stream(args: argparse.Namespace) -> int:
    from asr.inference.recognizer import Recognizer
    from asr.inference.recordings import open_live
    from asr.reporting.delivery import LivePrinter
    from asr.support.processes import stopping_between

    recognizer = Recognizer.from_flags(args)
    options = cli.stream_options(args) | {"hotwords": args.hotwords}
    recognizer.stream(**options)  # Report wrong settings before anyone has to speak.
    printer = LivePrinter(args.format)
    source = open_live(args.files[0], args.sample_rate or recognizer.sample_rate)
    with source as (blocks, rate), recognizer.dedicated():
        stream = recognizer.stream(rate, **options)
        try:
            for block in stopping_between(blocks):
                printer.show(stream.feed(block, catch_up=args.files == ["-"]))
        finally:  # What was said before Ctrl-C, or before a fault in the input, is not lost.
            printer.show(stream.finish())
    return 0


if __name__ == "__main__":
    cli.run(main)
