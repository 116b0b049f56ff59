"""Find the time of each word of a known text."""

import math
from collections.abc import Sequence
from pathlib import Path

from asr.support import cli
from asr.support.errors import InputError
from asr.support.files import read_text


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("align", __doc__, config=False)
    cli.add_run_flags(parser)
    cli.add_recording_flags(parser, ["ctm", "textgrid", "json", "srt", "vtt"])
    parser.add_argument(
        "--text", help="what one recording says; by default the .txt or .lab file beside each"
    )
    args = cli.parse_with_files(parser, argv)
    folder = cli.used_run(parser, args)

    from asr.data import audio
    from asr.data.utterance import Audio
    from asr.inference.recognizer import Recognizer
    from asr.inference.recordings import find_files
    from asr.reporting.delivery import Delivery
    from asr.reporting.transcripts import TranscribedFile

    delivery = Delivery(find_files(args.files), args.format, args.output, args.overwrite)
    if args.text is not None and len(delivery.paths) > 1:
        raise InputError("--text is for one recording. For more, put a .txt file beside each.")
    recognizer = Recognizer.load(folder, beam=False, **cli.recognizer_options(args))

    def align(path: str) -> TranscribedFile | InputError:
        try:
            text = _text_beside(path) if args.text is None else args.text
            transcript = recognizer.align(path, text)
            return TranscribedFile(path, transcript, audio.probe(Audio(path), math.inf).seconds)
        except InputError as error:
            return error

    return delivery.send(map(align, delivery.paths))


def _text_beside(recording: str) -> str:
    if not Path(recording).is_file():
        return ""  # Reading the audio says what is wrong.
    paths = [Path(recording).with_suffix(suffix) for suffix in (".txt", ".TXT", ".lab")]
    if not (found := [path for path in paths if path.is_file()]):
        raise InputError(f"{recording} has no text. Write it in {paths[0]}, or give --text.")
    return read_text(found[0])


if __name__ == "__main__":
    cli.run(main)
