"""The evaluation job."""

import contextlib
import io
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from asr.config import Config
from asr.data.batch import Batch
from asr.data.dataset import Data
from asr.decoding.beam import BeamSearch
from asr.decoding.estimate import estimate_arpa
from asr.decoding.words import Vocabulary
from asr.engine import components, search, vocabulary
from asr.engine.analysis import results_folder, write_results
from asr.engine.group import Group
from asr.engine.jobs import DataJob
from asr.engine.meters import Tally
from asr.engine.scoring import Scorer, load_metrics, log_omissions
from asr.engine.signals import Stopped, StopRequest
from asr.engine.system import Output, System
from asr.engine.weights import load_weights, read_preferred, serialise
from asr.files import as_json, write_atomically, writing
from asr.reporting import lines, mistakes
from asr.reporting.log import log
from asr.text import Preprocessor
from asr.text.counts import Counts


@dataclass(frozen=True)
class Options:
    split: str
    best: bool = True
    beam: bool = False
    tune: bool = False


class EvaluationJob(DataJob):
    def __init__(self, config: Config, folder: Path, options: Options) -> None:
        if config.model_type == "pretrained":  # One pass is all that a cache would save.
            data = config.data.model_copy(update={"cache_features": False})
            config = config.model_copy(update={"data": data})
        super().__init__(config)
        self.folder, self.options = folder, options
        self.output = results_folder(folder, options.split)
        self._vocabulary: Vocabulary | None = None
        self._ngram: str | None = None

    def open_data(self) -> Data:
        saved = Preprocessor.load(self.folder) if (self.folder / "text.json").exists() else None
        return components.open_data(self.config, saved)

    def open_splits(self, data: Data) -> None:
        data.examples(self.options.split)
        if self.options.tune:
            data.examples(self.config.evaluation.validation_sets[0])

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        self.open_splits(self.data)
        load_metrics(self.config)
        weights, self.origin = read_preferred(self.folder, self.options.best)
        self._system(weights)
        self.weights = serialise(weights).tobytes()  # A run in progress may replace the files.
        if self.options.beam:
            order = None if self.config.decode.lm else self.config.decode.lm_order
            if order and order != vocabulary.load(self.folder).lm_order:
                self._ngram = estimate_arpa(self.data.texts(), order)
            self._open_vocabulary()
        with writing(self.output):
            self.output.mkdir(parents=True, exist_ok=True)
            (self.output / "tuning.json").unlink(missing_ok=True)
        yield

    def run(self, group: Group, stop: StopRequest) -> None:
        weights = torch.load(io.BytesIO(self.weights), weights_only=True)
        system, split = self._system(weights).to(group.device), self.options.split
        scorer, beam, nbest = Scorer(self.config, self.data, group, stop), None, None
        if self.options.beam:
            labels = search.labels_of(system.criterion, self.data.preprocessor)
            beam = BeamSearch(labels, self._open_vocabulary(), self.config.decode)
        with group.watched():
            if beam and self.options.tune:
                self._tune(beam, system, scorer)
            tally, nbest = (
                self._search(beam, system, scorer) if beam else (scorer.score(system, split), {})
            )
            scores = scorer.summary(tally)
        if group.rank:
            return
        log_omissions(tally, split)
        if beam:
            scores["decode"] = beam.config.model_dump()
        nbest = nbest if self.config.decode.nbest > 1 else {}
        analysis = write_results(self.folder, self.data, split, tally, scores, nbest)
        print(f"{split}: {lines.scores(tally.counts)}")
        for name in scorer.metrics:
            print(f"{name}: {scores[name]:.3f}")
        print(mistakes.describe(analysis))
        print(f"The transcripts of {tally.counts.utterances:,} utterances are in {self.output}.")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_vocabulary": None}

    def _search(
        self, beam: BeamSearch, system: System, scorer: Scorer
    ) -> tuple[Tally, dict[int, Any]]:
        """The tally with the search's transcripts, and the n-best lists by position."""
        own: dict[int, Any] = {}

        def decode(position: int, _reference: str, scored: search.Scored) -> None:
            scorer.group.pulse.arrive()
            own[position] = [{"text": each.text, "score": each.score} for each in beam(*scored)]

        tally = _score_paths(system, scorer, self.options.split, decode)
        nbest = {key: value for part in scorer.group.all_gather(own) for key, value in part.items()}
        counts, transcripts = Counts(), []
        for each in tally.transcripts:  # Unreadable audio has no list, and stays all wrong.
            text = nbest[each.position][0]["text"] if each.position in nbest else ""
            counts.add_transcript(each.reference, text)
            transcripts.append(each._replace(hypothesis=text))
        errors = {"word_errors": counts.word_errors, "character_errors": counts.character_errors}
        return replace(
            tally, counts=replace(tally.counts, **errors), transcripts=transcripts
        ), nbest

    def _tune(self, beam: BeamSearch, system: System, scorer: Scorer) -> None:
        split, group = self.config.evaluation.validation_sets[0], scorer.group
        utterances: list[tuple[str, search.Scored]] = []
        _score_paths(
            system, scorer, split, lambda _, text, scored: utterances.append((text, scored))
        )

        def heed_signals() -> None:
            if number := scorer.stop.agreed(group.start_sum(scorer.stop.votes())()):
                raise Stopped(number)

        best, *others = search.tune(beam, utterances, group, heed_signals)
        weights = {"lm_weight": best.lm_weight, "word_score": best.word_score}
        beam.config = beam.config.model_copy(update=weights)
        log.info(
            "Of %d trials on %s, the best gives WER %.3f: --lm_weight %g --word_score %g",
            len(others) + 1, split, best.wer, best.lm_weight, best.word_score,
        )  # fmt: skip
        if group.rank == 0:
            trials = {"split": split, "trials": [each._asdict() for each in (best, *others)]}
            with writing(self.output):
                write_atomically(self.output / "tuning.json", as_json(trials, indent=1))

    def _open_vocabulary(self) -> Vocabulary:
        if not self._vocabulary:
            with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".arpa") as file:
                print(self._ngram or "", file=file, flush=True)
                ngram = Path(file.name) if self._ngram else None
                self._vocabulary = search.open_vocabulary(
                    self.config.decode, self.folder, self.data.preprocessor, ngram
                )
        return self._vocabulary

    def _system(self, weights: dict[str, torch.Tensor]) -> System:
        system = System(self.config, self.data.preprocessor)
        load_weights(system, weights, self.origin)
        return system


def _score_paths(
    system: System, scorer: Scorer, split: str, use: Callable[[int, str, search.Scored], None]
) -> Tally:
    """Score a split, and hand each utterance's position, reference and path scores to `use`."""

    def on_batch(batch: Batch, output: Output) -> None:
        rows = search.path_scores(system.criterion, output.emissions, system.output_lengths(batch))
        for position, reference, scored in zip(batch.positions, batch.references, rows):
            use(position, reference, scored)

    return scorer.score(system, split, on_batch=on_batch)
