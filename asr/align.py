"""Find the time of each word of a known text."""

import itertools
import os
from pathlib import Path

from asr.runs.outputs import check_outputs
from asr.support import cli, defaults, flags
from asr.support.errors import InputError
from asr.support.log import log

_FLAGS = (
    flags.recordings("ctm", "textgrid", "json", "srt", "vtt"),
    flags.one_of(flags.TEXT, flags.option("--transcript", "one recording's text", metavar="WORDS")),
    flags.switch("--every_word", "give a time also to words that seem unspoken"),
)


def main(argv: list[str] | None = None) -> int:
    args = cli.parse_for_run(cli.run_parser("align", __doc__, *_FLAGS), argv)
    if args.text and not os.path.exists(args.text):  # noqa: PTH110
        raise InputError(f"--text {args.text} does not exist. Give words as --transcript.")

    from asr.inference.recognizer import Recognizer
    from asr.inference.recordings import find_files, read_known_text, text_beside, texts_beside
    from asr.reporting.delivery import Delivery, TranscribedFile

    style = cli.options(defaults.SubtitleStyle, args)
    delivery = Delivery(find_files(args.files), args.format, args.output, style)
    text = read_known_text(args.text) if args.text else args.transcript
    beside = (file for path in delivery.paths if text is None for file in texts_beside(path)[:1])
    check_outputs(delivery.targets, args.overwrite, itertools.chain(args.inputs, beside))
    if text is not None and len(delivery.paths) > 1:
        flag = "--text" if args.text else "--transcript"
        raise InputError(f"{flag} is for one recording. For more, put a .txt file beside each.")
    recognizer = Recognizer.from_flags(args)

    def align(path: str) -> TranscribedFile | InputError:
        try:
            words = text
            if words is None:  # If the recording is missing, `align` reports that.
                words = read_known_text(text_beside(path)) if Path(path).is_file() else ""
            transcript = recognizer.align(path, words, every_word=args.every_word)
            for omission in transcript.omissions():
                log.warning(f"{path}: {omission}")
            return TranscribedFile(path, transcript)
        except InputError as error:
            return error

    return delivery.send(map(align, delivery.paths))


if __name__ == "__main__":
    cli.run(main)
