"""Stream a manifest's speech at the speaker's pace, and compare the text with the offline one.

The speech is each speaker's first utterances, joined end to end. The clock counts the real time of
each pass, and skips the time in which the stream would wait for the speaker.
"""

import argparse
import collections
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from benchmarking import Figure, Row, hardware, read_rows, report
from numpy import ndarray

from asr import Recognizer
from asr.data import Audio, audio
from asr.text.normalised import normalised_scores
from asr.text.transcripts import Word

_PIECE_SECONDS = 0.1  # A microphone delivers this much at a time.


class Live(NamedTuple):
    text: str
    delays: list[float]  # From each word's end until it was final.
    num_changes: int  # How often words that were final differed later.
    busy_seconds: float
    longest_lag: float  # The most that the text was behind the speaker, after a pass.


def first_of_each_speaker(rows: list[Row], minutes: float) -> list[Row]:
    share = 60 * minutes / len({row["speaker"] for row in rows})
    taken: dict[str, float] = collections.defaultdict(float)
    chosen = []
    for row in rows:
        if taken[row["speaker"]] < share:
            taken[row["speaker"]] += row["duration"]
            chosen.append(row)
    return chosen


def speak(recognizer: Recognizer, samples: ndarray, chunk_seconds: float | None) -> Live:
    rate, stream = recognizer.sample_rate, recognizer.stream(chunk_seconds=chunk_seconds)
    final: list[Word] = []
    delays, lags, num_changes, num_fed, clock, busy, is_over = [], [], 0, 0, 0.0, 0.0, False
    while not is_over:
        clock, is_over = max(clock, num_fed / rate + _PIECE_SECONDS), num_fed == len(samples)
        piece, started = samples[num_fed : round(clock * rate)], time.perf_counter()
        transcript = stream.finish() if is_over else stream.feed(piece, catch_up=True)
        spent = time.perf_counter() - started
        clock, busy, num_fed = clock + spent, busy + spent, num_fed + len(piece)
        lags.append(clock - num_fed / rate)
        num_changes += transcript.words[: len(final)] != final
        delays += [clock - word.end for word in transcript.words[len(final) : transcript.num_final]]
        final = transcript.words[: transcript.num_final]
    return Live(transcript, delays, num_changes, busy, max(lags))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--manifest", type=Path, required=True, help="with speakers and durations")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--chunk_seconds", type=float)
    parser.add_argument("--precision")
    parser.add_argument("--language", default="en", help="whose rules normalise the text")
    args = parser.parse_args()
    recognizer = Recognizer.load(args.run, device="cpu", precision=args.precision)
    rows, rate = (
        first_of_each_speaker(read_rows(args.manifest), args.minutes),
        recognizer.sample_rate,
    )
    clips = [audio.load(Audio(str(args.manifest.parent / row["audio"])), rate) for row in rows]
    samples, reference = np.concatenate(clips), " ".join(row["text"] for row in rows)

    def wer(hypothesis: str) -> float:
        return float(normalised_scores([(reference, hypothesis)], args.language, True)["wer"])

    with recognizer.dedicated():
        offline = wer(recognizer.transcribe(samples))
        alone = wer(" ".join(map(str, recognizer.transcribe_many(clips))))
        live = speak(recognizer, samples, args.chunk_seconds)
    seconds, (median, late) = len(samples) / rate, np.quantile(live.delays, [0.5, 0.95])
    rates = f"{wer(live.text):.2f} - {offline:.2f}; {alone:.2f} for the utterances one by one"
    figures = [
        Figure("WER, live - offline", wer(live.text) - offline, rates, at_most=1.5),
        Figure("changes of final text", live.num_changes, f"{len(live.delays):,} words", at_most=0),
        Figure("seconds until a word is final", median, f"the median; 95% within {late:.2f} s"),
        Figure(
            "computing time / audio time",
            live.busy_seconds / seconds,
            f"{seconds:.0f} s of audio; at most {live.longest_lag:.2f} s behind",
            at_most=1,
        ),
    ]
    report(f"{args.run} live, on {hardware(torch.device('cpu'))}", figures)


if __name__ == "__main__":
    main()
