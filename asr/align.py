"""Find the time of each word of a known text."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from asr.runs.outputs import check_outputs
from asr.support import cli
from asr.support.errors import InputError
from asr.support.log import log


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.run_parser("align", __doc__)
    cli.add_recording_flags(parser, ["ctm", "textgrid", "json", "srt", "vtt"])
    texts = parser.add_mutually_exclusive_group()
    cli.add_text_flag(texts)
    texts.add_argument("--transcript", metavar="WORDS", help="what one recording says")
    parser.add_argument(
        "--every_word", action="store_true", help="give a time also to words that seem unspoken"
    )
    args = cli.parse_for_run(parser, argv)
    if args.text and not os.path.exists(args.text):  # noqa: PTH110
        raise InputError(f"--text {args.text} does not exist. Give words as --transcript.")

    from asr.data import audio
    from asr.data.utterance import Audio
    from asr.inference.recognizer import Recognizer
    from asr.inference.recordings import find_files, read_known_text, text_beside, texts_beside
    from asr.reporting.delivery import Delivery
    from asr.reporting.transcripts import TranscribedFile

    delivery = Delivery(find_files(args.files), args.format, args.output)
    given = read_known_text(args.text) if args.text else args.transcript
    beside = (text for path in delivery.paths if given is None for text in texts_beside(path)[:1])
    check_outputs(delivery.targets, args.overwrite, itertools.chain(args.inputs, beside))
    if given is not None and len(delivery.paths) > 1:
        flag = "--text" if args.text else "--transcript"
        raise InputError(f"{flag} is for one recording. For more, put a .txt file beside each.")
    recognizer = Recognizer.from_flags(args)

    def align(path: str) -> TranscribedFile | InputError:
        try:
            text = given
            if text is None:  # Without the recording, reading it says what is wrong.
                text = read_known_text(text_beside(path)) if Path(path).is_file() else ""
            transcript = recognizer.align(path, text, every_word=args.every_word)
            for omission in transcript.omissions():
                log.warning(f"{path}: {omission}")
            return TranscribedFile(path, transcript, audio.probe(Audio(path)).seconds)
        except InputError as error:
            return error

    return delivery.send(map(align, delivery.paths))


if __name__ == "__main__":
    cli.run(main)
