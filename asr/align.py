"""Find the time of each word of a known text."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from asr.runs.outputs import check_outputs
from asr.support import cli
from asr.support.errors import InputError
from asr.support.log import log


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("align", __doc__, config=False)
    cli.add_run_flags(parser)
    cli.add_recording_flags(parser, ["ctm", "textgrid", "json", "srt", "vtt"])
    parser.add_argument(
        "--text", help="what one recording says; by default the text or subtitles beside each"
    )
    parser.add_argument(
        "--every_word", action="store_true", help="give a time also to words that seem unspoken"
    )
    args = cli.parse_with_files(parser, argv)
    folder = cli.used_run(parser, args)

    from asr.data import audio
    from asr.data.utterance import Audio
    from asr.inference.recognizer import Recognizer
    from asr.inference.recordings import find_files, read_known_text, text_beside, texts_beside
    from asr.reporting.delivery import Delivery
    from asr.reporting.transcripts import TranscribedFile

    delivery = Delivery(find_files(args.files), args.format, args.output)
    texts = (texts_beside(path)[:1] for path in delivery.paths if args.text is None)
    inputs = itertools.chain(cli.named_files(args), itertools.chain.from_iterable(texts))
    check_outputs(delivery.targets, args.overwrite, inputs)
    if args.text is not None and len(delivery.paths) > 1:
        raise InputError("--text is for one recording. For more, put a .txt file beside each.")
    recognizer = Recognizer.load(folder, beam=False, **cli.recognizer_options(args))

    def align(path: str) -> TranscribedFile | InputError:
        try:
            text = args.text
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
