"""The evaluation job."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch

from asr.config import Config
from asr.config.load import overrides_for_other_data
from asr.data.corpus.splits import EVERYTHING, label
from asr.data.dataset import Data
from asr.data.hashing import digest
from asr.decoding.beam import BeamSearch
from asr.decoding.confidence import Calibration
from asr.distributed.group import Group
from asr.distributed.signals import StopRequest
from asr.evaluation import tuning
from asr.evaluation.analysis import (
    describe_data,
    result_files,
    results_folder,
    without_edits,
    write_results,
)
from asr.evaluation.calibration import JudgedWords
from asr.evaluation.meters import Tally
from asr.evaluation.scoring import Scorer, Scores, load_metrics, log_omissions
from asr.evaluation.searcher import Searcher
from asr.evaluation.trained_job import RouteOptions, TrainedJob
from asr.reporting import lines, mistakes
from asr.runs.decoding import calibrations, fitted_data, tuned
from asr.runs.trust import open_config
from asr.support.errors import InputError
from asr.support.files import read_json, writing
from asr.support.log import log
from asr.system.streaming import hear_in_chunks
from asr.system.system import System

_PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass(frozen=True)
class EvaluationOptions:
    split: str
    best: bool = True
    beam: bool = False
    tune: bool = False
    save: bool = False
    calibrate: bool = False
    hotwords: Path | None = None
    chunk_seconds: float | None = None
    output: Path | None = None
    overwrite: bool = False
    inputs: Sequence[str | Path] = ()  # The files that the command line names.
    is_as_tuned: bool = False  # Whether the search is the one that the run keeps.
    is_new_corpus: bool = False
    route: RouteOptions = field(default_factory=RouteOptions)


class EvaluationJob(TrainedJob):
    def __init__(self, config: Config, folder: Path, options: EvaluationOptions) -> None:
        super().__init__(config, folder, options.split, options.is_new_corpus, options.route)
        self.options = options
        self._searcher: Searcher | None = None
        self._tuning: dict[str, Any] | None = None

    @classmethod
    def of_run(
        cls,
        folder: Path,
        given_config: str | None,
        overrides: list[str],
        trust_code: bool,
        *,
        data: str | None,
        split: str | None,
        beam: bool | None,
        **options: Any,
    ) -> Self:
        """`data` is another corpus. A `beam` of None leaves the search to the run."""
        is_new = data is not None
        overrides = ([] if data is None else overrides_for_other_data(data)) + overrides
        config = open_config(folder, given_config, overrides, trust_code, reads_data=True)
        if beam is not False and (as_tuned := tuned.applied(config, folder, overrides)):
            log.info("Searching as the run was tuned. --no_beam takes the best path.")
            config, beam, options["is_as_tuned"] = as_tuned, True, True
        split = split or (EVERYTHING if is_new else "validation")
        chosen = EvaluationOptions(split, beam=bool(beam), is_new_corpus=is_new, **options)
        return cls(config, folder, chosen)

    def open_splits(self, data: Data) -> None:
        super().open_splits(data)
        if self.options.tune or self.options.calibrate:
            data.check_fit_to_validate(self.config.evaluation.validation_sets[:1])
            data.examples(self.config.evaluation.validation_sets[0])

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        self.open_scored_data()
        self.output = self.options.output or self._default_output()
        inputs = itertools.chain(self.options.inputs, self.inputs())
        result_files(self.output).check(self.options.overwrite, inputs)
        load_metrics(self.config)
        best, beam = self.options.best, self.options.beam
        calibration = calibrations.load(self.folder, self.read_weights(best), beam, quietly=True)
        self._is_tuned_here = self._is_fitted_on_scored_data(bool(calibration))
        if self.options.beam:
            self._searcher = Searcher(self.config, self.folder, self.data, self.options.hotwords)
            self._searcher.check_ids(self.data, self.options.split)
        if self.options.save or self.options.calibrate:
            with writing(self.folder, advice="Copy the run to a folder that you can write to."):
                tempfile.TemporaryFile(dir=self.folder).close()
        with writing(self.output, advice="Give a folder that you can write to as --output."):
            self.output.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.output).close()
        yield

    def _default_output(self) -> Path:
        """`eval/SPLIT`, unless that has results of other data, or ones that a person has edited."""
        usual = self._folder_for_data()
        return usual if self.options.overwrite else without_edits(usual)

    def _folder_for_data(self) -> Path:
        scored = describe_data(self.data, self.options.split)
        usual = results_folder(self.folder, scored["split"])
        if not self.options.is_new_corpus:
            if not self.is_other_data or not (usual / "summary.json").exists():
                return usual
            with contextlib.suppress(InputError, AttributeError, LookupError, TypeError):
                if scored.items() <= read_json(usual / "summary.json")["data"].items():
                    return usual
        name = Path(scored["path"]).name
        return usual.with_name(f"{usual.name}-{name}-{digest(scored)[:8]}")

    def _is_fitted_on_scored_data(self, is_calibrated: bool) -> bool:
        """Whether the search is tuned, or the confidences calibrated, on any scored audio."""
        options, fitted = self.options, []
        validation = self.config.evaluation.validation_sets[0]
        if options.tune or options.calibrate:
            fitted.append(fitted_data.describe(self.data, validation))
        stored = [tuned.fitted_on(self.folder)] if options.is_as_tuned else []
        if is_calibrated and not options.calibrate:
            stored.append(calibrations.fitted_on(self.folder, options.beam))
        if None in stored and options.split == validation and not self.is_other_data:
            return True  # A file that does not name its data was fitted on the validation split.
        fitted += filter(None, stored)
        return any(fitted_data.overlaps(own, self.data, options.split) for own in fitted)

    def score(self, group: Group, stop: StopRequest) -> None:
        system, scorer = self.system_and_scorer(group, stop)
        settings: Scores = {"precision": _PRECISIONS[system.dtype]}
        settings |= {"weights": self.weights_fingerprint, "tuned_on_this_data": self._is_tuned_here}
        settings |= {key: value for key, value in self.options.route._asdict().items() if value}
        if (chunking := system.model.chunking) and chunking.in_evaluation:
            settings["chunk_seconds"] = round(chunking.in_evaluation * chunking.frame_seconds, 6)
        beam = self._searcher.beam(system.criterion) if self._searcher else None
        with group.watched():
            if beam:
                beam = self._tuned(beam, system, scorer) if self.options.tune else beam
                settings["decode"] = beam.config.model_dump()
            tally, confidence = self._score(system, scorer, beam)
            scores = scorer.summary(tally) | confidence | settings
        if group.rank == 0:
            self._report(tally, scores)

    def _tuned(self, beam: BeamSearch, system: System, scorer: Scorer) -> BeamSearch:
        found = tuning.tune(beam, system, scorer, self.config.evaluation.validation_sets[0])
        beam = beam.with_settings(**found.best)
        log.info(found)
        if beam.vocabulary.lm and not beam.needs_lm:
            log.info("The search is best without this language model.")
        self._tuning = found.stored()
        if scorer.group.rank == 0 and self._searcher and self.options.save:
            self._searcher.save(beam, fitted_data.describe(self.data, found.split))
            log.info(f"{self.folder} now searches so by default.")
        return beam

    def _score(
        self, system: System, scorer: Scorer, beam: BeamSearch | None
    ) -> tuple[Tally, Scores]:
        """The tally, with the quality of the words' confidences if they are calibrated."""
        options = self.options
        calibration = calibrations.load(self.folder, system, options.beam, options.calibrate)
        has_confidences = bool(calibration or options.calibrate)

        def tally_of(split: str) -> Tally:
            task = f"Scoring {label(split)}"
            return scorer.score(system, scorer.plan(split), beam, task, has_confidences)

        tally = tally_of(options.split)
        if not has_confidences:
            return tally, {}
        if options.calibrate or not calibration:
            split = self.config.evaluation.validation_sets[0]
            words = JudgedWords.of(tally if split == options.split else tally_of(split))
            if not len(words.is_right):
                log.warning(f"The run writes no word on {split}, so nothing is calibrated.")
                return tally, {}
            calibration = Calibration.fit(*words)
            if scorer.group.rank == 0:
                fitted_on = fitted_data.describe(self.data, split)
                calibrations.save(self.folder, system, options.beam, calibration, fitted_on)
            log.info(f"{self.folder} now keeps confidences calibrated on {split}.")
        return tally, {"confidence": JudgedWords.of(tally).measure(calibration)}

    def _report(self, tally: Tally, scores: Scores) -> None:
        split = self.options.split
        log_omissions(tally, split)
        if self._searcher and self._searcher.hotwords:
            scores["hotwords"] = self._searcher.listed_rates(tally)
        analysis = write_results(self.output, self.data, split, tally, scores, self._tuning)
        print(f"{analysis['split']}: {lines.scores(tally.counts)}")
        for caveat in lines.caveats(analysis):
            print(f"This score is flattered: {caveat}.")
        for name in self.config.evaluation.metrics:
            print(f"{name}: {scores[name]:.3f}")
        print(mistakes.describe(analysis))
        if isinstance(scores.get("hotwords"), dict):
            print(mistakes.describe_hotwords(scores["hotwords"]))
        if isinstance(scores.get("confidence"), dict):
            print(mistakes.describe_confidences(scores["confidence"]))
        print(f"The transcripts of {tally.counts.utterances:,} utterances are in {self.output}.")

    def system_with(self, weights: dict[str, torch.Tensor]) -> System:
        system = super().system_with(weights)
        if self.options.chunk_seconds is not None:
            hear_in_chunks(system.model, self.options.chunk_seconds)
        return system
