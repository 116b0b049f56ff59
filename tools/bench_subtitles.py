"""Join a manifest's utterances into one recording, and measure how readable its subtitles are."""

import argparse
import itertools
import re
from pathlib import Path

import numpy as np
import srt
from benchmarking import Figure, read_rows, report

from asr import Recognizer
from asr.data import Audio, audio
from asr.reporting import subtitles
from asr.support.defaults import SubtitleStyle

_MARK = re.compile(r"[.!?…][\"'”“»)]*$")  # Any such mark counts, also that of an abbreviation.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="of a model that writes punctuation")
    parser.add_argument("--manifest", type=Path, required=True, help="of whole files")
    args = parser.parse_args()
    recognizer = Recognizer.load(args.run)
    files = (Audio(str(args.manifest.parent / row["audio"])) for row in read_rows(args.manifest))
    samples = np.concatenate([audio.load(file, recognizer.sample_rate) for file in files])
    transcript = recognizer.transcribe(samples)
    cues = list(srt.parse(subtitles.as_srt(subtitles.cues_of(transcript, SubtitleStyle()))))

    words = [cue.content.split() for cue in cues]
    num_marks = sum(bool(_MARK.search(word)) for word in transcript.split())
    num_ends = sum(bool(_MARK.search(each[-1])) for each in words)
    num_kept = len(list(itertools.chain(*words)))
    seconds = np.array([(cue.end - cue.start).total_seconds() for cue in cues])
    longest = max(len(line) for cue in cues for line in cue.content.splitlines())
    figures = [
        Figure(
            "% of sentences that end a cue",
            100 * num_ends / num_marks,
            f"{num_ends} of {num_marks}",
            at_least=90,
        ),
        Figure("words lost", len(transcript.split()) - num_kept, f"{num_kept:,} are shown", 0),
        Figure(
            "% of cues under 1 s",
            100 * (seconds < 1).mean(),
            f"{len(cues)} cues of {seconds.min():.2f} to {seconds.max():.2f} s",
        ),
        Figure("characters in the longest line", longest, "", SubtitleStyle.line_length),
    ]
    report(f"{args.run}, {transcript.seconds / 60:.1f} minutes", figures)


if __name__ == "__main__":
    main()
