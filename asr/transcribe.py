"""Transcribe recordings of any length with a trained run."""

from collections.abc import Sequence

from asr.support import cli
from asr.support.errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("transcribe", __doc__, config=False)
    cli.add_run_flags(parser)
    cli.add_recording_flags(parser, ["text", "json", "srt", "vtt", "ctm"])
    cli.add_beam_flags(parser)
    args = cli.parse_with_files(parser, argv)
    folder, beam = cli.used_run(parser, args), cli.wants_beam(parser, args)

    from asr.inference.recognizer import Recognizer
    from asr.inference.recordings import find_files
    from asr.reporting.delivery import Delivery
    from asr.reporting.transcripts import TranscribedFile

    delivery = Delivery(find_files(args.files), args.format, args.output, args.overwrite)
    args.override += cli.beam_overrides(args)
    recognizer = Recognizer.load(folder, beam=beam, **cli.recognizer_options(args))
    results = recognizer.transcribe_many(delivery.paths, hotwords=args.hotwords)
    return delivery.send(
        result if isinstance(result, InputError) else TranscribedFile(path, result)
        for path, result in zip(delivery.paths, results)
    )


if __name__ == "__main__":
    cli.run(main)
