"""Time the beam search beside flashlight-text's, on a CTC run's emissions for a manifest.

Both get the same emissions, language model, beam and threshold, on one thread. Each gets the best
weights of one grid, and flashlight the fewest tokens a frame that cost it under 1% of its WER.
"""

import argparse
import itertools
import json
import math
import random
import time
from collections.abc import Callable
from pathlib import Path

import torch
from benchmarking import Figure, hardware, median_seconds, report
from flashlight.lib.text import decoder as flashlight
from flashlight.lib.text.decoder.kenlm import KenLM
from flashlight.lib.text.dictionary import Dictionary

from asr.config import Config
from asr.config.load import as_overrides
from asr.decoding.beam import FrameBeam
from asr.decoding.hotwords import spell_hotwords
from asr.decoding.hypothesis import UtteranceScores
from asr.decoding.lm.loading import open_lm
from asr.decoding.matching import writable_words
from asr.inference.route import Route
from asr.inference.window_encoder import Wanted
from asr.runs.run import Run as TrainedRun
from asr.runs.search import RunSearch
from asr.support.files import read_lines
from asr.text import WORDSEP, Preprocessor
from asr.text.counts import ErrorCounts
from asr.text.fitting import TextFitter

Run = Callable[[], list[str]]

CPU = torch.device("cpu")
GRID = list(itertools.product([0.2, 0.5, 0.8], [0.0, 2.0]))  # lm_weight and word_score
TOKEN_BEAMS = (4, 8, 16, 32)
HOTWORDS = 2000
WHOLE_SECONDS = 3600  # No utterance is cut into windows.


class Flashlight:
    """Its lexicon decoder, which is the one that takes a model of words."""

    def __init__(self, path: Path, preprocessor: Preprocessor, config: Config) -> None:
        self.words, self.config = (
            list(writable_words(open_lm(path).words, preprocessor).values()),
            config,
        )
        self.lm = KenLM(str(path), Dictionary([*self.words, "<unk>"]))
        self.blank = len(preprocessor.tokens)
        # Letters end each word with the separator, and pieces have it in them.
        separator = [] if preprocessor.pieces else [preprocessor.tokens_to_index[WORDSEP]]
        self.silence = (separator or [self.blank])[0]
        self.trie = flashlight.Trie(self.blank + 1, self.silence)
        for number, word in enumerate(self.words):
            spelling = preprocessor.encode(word).tolist()
            spelling = [token for token in spelling if token not in separator] + separator
            self.trie.insert(spelling, number, self.lm.score(self.lm.start(True), number)[1])
        self.trie.smear(flashlight.SmearingMode.MAX)

    def runner(
        self, scores: list[UtteranceScores], weights: tuple[float, float], tokens: int
    ) -> Run:
        options = flashlight.LexiconDecoderOptions(
            beam_size=self.config.decode.beam_size,
            beam_size_token=tokens,
            beam_threshold=self.config.decode.beam_threshold,
            lm_weight=weights[0] * math.log(10),  # Its model gives logarithms to base 10.
            word_score=weights[1],
            unk_score=-math.inf,
            sil_score=0,
            log_add=False,
            criterion_type=flashlight.CriterionType.CTC,
        )
        search = flashlight.LexiconDecoder(
            options, self.trie, self.lm, self.silence, self.blank, len(self.words), [], False
        )

        def text_of(utterance: UtteranceScores) -> str:
            found = search.decode(utterance.frames.ctypes.data, *utterance.frames.shape)
            return " ".join(self.words[word] for word in found[0].words if word >= 0)

        return lambda: list(map(text_of, scores))


def measure(run: Path, manifest: Path, lm: Path, limit: int, rounds: int) -> list[Figure]:
    trained = TrainedRun.open(run)
    config, task, preprocessor = trained.config, trained.task(*trained.weights()), trained.tokenizer
    fitter = TextFitter(preprocessor)
    rows = [json.loads(line) for _, line in read_lines(manifest)]
    rows = random.Random(0).sample(rows, min(limit, len(rows)))
    started, files = time.perf_counter(), [manifest.parent / row["audio"] for row in rows]
    route = Route(task, WHOLE_SECONDS)
    scores = []
    for decoded in route.run(map(route.cutter.source, files), 1, wanted=Wanted(scores=True)):
        list(decoded)
        frames = decoded.whole and decoded.whole.passage.hypothesis.frames
        assert frames
        scores.append(frames.scores)
    model_seconds = time.perf_counter() - started

    def wer(decode: Run) -> float:
        counts = ErrorCounts()
        for row, text in zip(rows, decode(), strict=True):
            counts.add_transcript(fitter.fit(row["text"]), text)
        return counts.summary()["wer"]

    def runner(beam: FrameBeam) -> Run:
        return lambda: [found[0].text for found in beam.search_all(scores)]

    def best_beam(closed: bool) -> FrameBeam:
        searched = TrainedRun.open(run, as_overrides({"decode.lexicon": closed, "decode.lm": lm}))
        beam = RunSearch(searched).beam(task)
        assert isinstance(beam, FrameBeam)
        beams = (beam.with_settings(lm_weight=weight, word_score=score) for weight, score in GRID)
        return min(beams, key=lambda beam: wer(runner(beam)))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    theirs, ours = Flashlight(lm, preprocessor, config), best_beam(closed=False)
    rates = {weights: wer(theirs.runner(scores, weights, TOKEN_BEAMS[-1])) for weights in GRID}
    weights = min(rates, key=rates.__getitem__)
    tokens = next(
        k for k in TOKEN_BEAMS if wer(theirs.runner(scores, weights, k)) <= 1.01 * rates[weights]
    )
    listed = random.Random(0).sample(theirs.words, min(HOTWORDS, len(theirs.words)))

    def with_hotwords() -> list[str]:
        written = spell_hotwords((("", word) for word in listed), fitter, "hotwords")
        return runner(ours.with_hotwords({None: written}))()

    contenders = {
        "flashlight": theirs.runner(scores, weights, tokens),
        "open vocabulary": runner(ours),
        "lexicon": runner(best_beam(closed=True)),
        "hotwords": with_hotwords,
    }
    seconds = median_seconds(contenders, CPU, rounds)
    errors = {name: wer(decode) for name, decode in contenders.items()}
    torch.set_num_threads(threads)
    threaded = median_seconds({"ours": runner(ours)}, CPU, rounds)["ours"]

    figures, own = [], seconds["open vocabulary"]
    for name in ("open vocabulary", "lexicon"):
        times = (
            f"{seconds[name]:.2f} s / {seconds['flashlight']:.2f} s with {tokens} tokens a frame"
        )
        figures += [
            Figure(f"{name}: time / flashlight's", seconds[name] / seconds["flashlight"], times, 1),
            Figure(
                f"{name}: WER / flashlight's",
                errors[name] / errors["flashlight"],
                f"{errors[name]:.2f} / {errors['flashlight']:.2f}",
                at_most=1,
            ),
        ]
    return [
        *figures,
        Figure(f"time with {len(listed):,} hotwords / without", seconds["hotwords"] / own, "", 2),
        Figure(f"time on {threads} threads / on one", threaded / own, f"{threaded:.2f} s"),
        Figure("that time / the model's", threaded / model_seconds, f"{model_seconds:.1f} s", 0.1),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="CTC runs, over letters or pieces")
    parser.add_argument("--manifest", type=Path, required=True, help="with `audio` and `text`")
    parser.add_argument("--lm", type=Path, required=True, help="a plain ARPA model of words")
    parser.add_argument("--utterances", type=int, default=100, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path, help="add the figures to this file")
    args = parser.parse_args()
    for run in args.runs:
        figures = measure(run, args.manifest, args.lm, args.utterances, args.rounds)
        report(f"{run}, {hardware(CPU)}", figures, args.output)


if __name__ == "__main__":
    main()
