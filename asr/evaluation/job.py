"""The evaluation job."""

import contextlib
import io
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from asr.config import Config
from asr.config.load import differences
from asr.data.corpus.holdout import Holdout, Traces
from asr.data.corpus.splits import LostHoldout, label
from asr.data.dataset import Data
from asr.data.epochs import plan_evaluation
from asr.data.hashing import digest
from asr.data.readers.source import MissingSplit
from asr.decoding.beam import BeamSearch
from asr.decoding.confidence import Calibration
from asr.decoding.decoder import BestPath, Decoder, Labels
from asr.distributed import device
from asr.distributed.group import Group
from asr.distributed.jobs import DataJob
from asr.distributed.signals import StopRequest
from asr.evaluation import tuning
from asr.evaluation.analysis import describe_data, results_folder, write_results
from asr.evaluation.calibration import JudgedWords, WithEvidence
from asr.evaluation.meters import Tally
from asr.evaluation.scoring import Scorer, Scores, load_metrics, log_omissions
from asr.evaluation.searcher import Searcher
from asr.models.registry import model_entry
from asr.reporting import lines, mistakes
from asr.runs import holdout_file, training_text
from asr.runs.decoding import calibrations
from asr.runs.weights import load_weights, read_preferred, serialise
from asr.support.errors import InputError
from asr.support.files import as_json, read_json, write_output, writing
from asr.support.log import log
from asr.system import components
from asr.system.config import load_config
from asr.system.feeding import DataFault
from asr.system.sizing import with_fitting_limit
from asr.system.streaming import hear_in_chunks
from asr.system.system import System
from asr.text import Preprocessor
from asr.text.scripts import units_of

_DATA_ADVICE = "To score all of another corpus, give it as --data."
_SPLIT_ADVICE = "Leave --split out to score all."
# The keys of `data` that decide which utterances a split has.
_CHOOSING = ("data_path", "splits", "audio_root", "columns", "num_samples", "fold")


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
    is_new_corpus: bool = False


class EvaluationJob(DataJob):
    def __init__(self, config: Config, folder: Path, options: EvaluationOptions) -> None:
        if model_entry(config).raw_audio():  # A cache of its states would save only one pass.
            data = config.data.model_copy(update={"cache_features": False})
            config = config.model_copy(update={"data": data})
        super().__init__(config)
        self.folder, self.options = folder, options
        self._is_other_data = options.is_new_corpus or _is_other_data(config, folder, options.split)
        self._holdout: Holdout | Traces | None = holdout_file.load(folder)
        self._searcher: Searcher | None = None

    def open_data(self) -> Data:
        saved = Preprocessor.load(self.folder) if (self.folder / "text.json").exists() else None
        if not saved and self.options.is_new_corpus and not self.config.data.tokens:
            raise InputError(
                f"{self.folder} does not store its tokens, and another corpus would give others. "
                "Set data.tokens to a file that lists them."
            )
        return components.open_data(self.config, saved, self._holdout)

    def open_splits(self, data: Data) -> None:
        data.examples(self.options.split)
        if self.options.tune or self.options.calibrate:
            data.examples(self.config.evaluation.validation_sets[0])

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        self._open_scored_data()
        self.output = self.options.output or self._default_output()
        load_metrics(self.config)
        weights, self.origin = read_preferred(self.folder, self.options.best)
        calibrations.load(self.folder, self._system(weights), self.options.beam, quietly=True)
        self.weights = serialise(weights).tobytes()  # A run in progress may replace the files.
        if self.options.beam:
            self._searcher = Searcher(self.config, self.folder, self.data, self.options.hotwords)
            self._searcher.check_ids(self.data, self.options.split)
        if self.options.save or self.options.calibrate:
            with writing(self.folder, advice="Copy the run to a folder that you can write to."):
                tempfile.TemporaryFile(dir=self.folder).close()
        with writing(self.output, advice="Give a folder that you can write to as --output."):
            self.output.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.output).close()
            (self.output / "tuning.json").unlink(missing_ok=True)
        yield

    def run(self, group: Group, stop: StopRequest) -> None:
        try:
            with device.using_tf32(self.config.optim.tf32):
                self._evaluate(group, stop)
        except DataFault as fault:
            raise fault.error from None

    def _open_scored_data(self) -> None:
        try:
            self.open_splits(self.data)
        except MissingSplit as error:
            advice = _SPLIT_ADVICE if self.options.is_new_corpus else _DATA_ADVICE
            raise InputError(f"{error} {advice}") from None
        except LostHoldout:
            if not self._is_other_data:
                raise
            self._holdout = self._data = None  # It is another corpus, with a holdout of its own.
            self.open_splits(self.data)
        if self._is_other_data and self.data.splits and self.data.splits.holdout.unit:
            log.info(_DATA_ADVICE)

    def _default_output(self) -> Path:
        """`eval/SPLIT`, unless other data would replace the results that are there."""
        scored = describe_data(self.data, self.options.split)
        usual = results_folder(self.folder, scored["split"])
        if not self.options.is_new_corpus:
            if not self._is_other_data or not (usual / "summary.json").exists():
                return usual
            with contextlib.suppress(InputError, LookupError, TypeError):
                if read_json(usual / "summary.json")["data"] == scored:
                    return usual
        name = Path(scored["path"]).name
        return usual.with_name(f"{usual.name}-{name}-{digest(scored)[:8]}")

    def _evaluate(self, group: Group, stop: StopRequest) -> None:
        weights = torch.load(io.BytesIO(self.weights), weights_only=True)
        system, split = self._system(weights).to(group.device), self.options.split
        config = self.config
        if config.optim.max_seconds_per_rank == "auto":
            batches = plan_evaluation(self.data, config, split, None, group.rank, group.size)
            config = with_fitting_limit(config, system.eval(), batches, group, training=False)
        scorer = Scorer(config, self.data, group, stop)
        settings: Scores = {}
        if (chunking := system.model.chunking) and chunking.in_evaluation:
            settings["chunk_seconds"] = round(chunking.in_evaluation * chunking.frame_seconds, 6)
        decoder: Decoder = BestPath(system.criterion, self.data.hypothesis)
        beam = self._searcher.beam(system.criterion) if self._searcher else None
        with group.watched():
            if beam:
                decoder = beam = self._tuned(beam, system, scorer) if self.options.tune else beam
                settings["decode"] = beam.config.model_dump()
            tally, confidence = self._score(system, scorer, decoder)
            scores = scorer.summary(tally) | confidence | settings
        if group.rank == 0:
            self._report(tally, scores)

    def _tuned(self, beam: BeamSearch, system: System, scorer: Scorer) -> BeamSearch:
        found = tuning.tune(beam, system, scorer, self.config.evaluation.validation_sets[0])
        beam = beam.with_settings(**found.best)
        log.info(found)
        if beam.vocabulary.lm and not beam.needs_lm:
            log.info("The search is best without this language model.")
        if scorer.group.rank == 0:
            write_output(self.output / "tuning.json", as_json(found.stored(), indent=1))
            if self._searcher and self.options.save:
                self._searcher.save(beam)
                log.info(f"{self.folder} now searches so by default.")
        return beam

    def _score(self, system: System, scorer: Scorer, decoder: Decoder) -> tuple[Tally, Scores]:
        """With the quality of the words' confidences, if they are calibrated."""
        options, preprocessor = self.options, self.data.preprocessor

        def tally_of(split: str) -> Tally:
            return scorer.score(system, scorer.plan(split), decoder, f"Scoring {label(split)}")

        calibration = calibrations.load(self.folder, system, options.beam, options.calibrate)
        if not (calibration or options.calibrate):
            return tally_of(options.split), {}
        is_segmented = training_text.load(self.folder).is_segmented(preprocessor)
        units = str.split if is_segmented else units_of
        labels = Labels.of(system.criterion, preprocessor.tokens)
        decoder = WithEvidence(decoder, system.criterion, labels, units)
        tally = tally_of(options.split)
        if options.calibrate or not calibration:
            split = self.config.evaluation.validation_sets[0]
            words = JudgedWords.of(tally if split == options.split else tally_of(split), units)
            if not len(words.is_right):
                log.warning(f"The run writes no word on {split}, so nothing is calibrated.")
                return tally, {}
            calibration = Calibration.fit(*words)
            if scorer.group.rank == 0:
                calibrations.save(self.folder, system, options.beam, calibration)
            log.info(f"{self.folder} now keeps confidences calibrated on {split}.")
        return tally, {"confidence": JudgedWords.of(tally, units).measure(calibration)}

    def _report(self, tally: Tally, scores: Scores) -> None:
        split = self.options.split
        log_omissions(tally, split)
        if self._searcher and self._searcher.hotwords:
            scores["hotwords"] = self._searcher.listed_rates(tally)
        analysis = write_results(self.output, self.data, split, tally, scores)
        print(f"{analysis['split']}: {lines.scores(tally.counts)}")
        for name in self.config.evaluation.metrics:
            print(f"{name}: {scores[name]:.3f}")
        print(mistakes.describe(analysis))
        if isinstance(scores.get("hotwords"), dict):
            print(mistakes.describe_hotwords(scores["hotwords"]))
        if isinstance(scores.get("confidence"), dict):
            print(mistakes.describe_confidences(scores["confidence"]))
        print(f"The transcripts of {tally.counts.utterances:,} utterances are in {self.output}.")

    def _system(self, weights: dict[str, torch.Tensor]) -> System:
        system = System(self.config, self.data.preprocessor)
        load_weights(system, weights, self.origin)
        if self.options.chunk_seconds is not None:
            hear_in_chunks(system.model, self.options.chunk_seconds)
        return system


def _is_other_data(config: Config, run: Path, split: str) -> bool:
    if "/" in split:
        return True
    try:
        saved = load_config(run / "config.json")
    except InputError:
        return False
    changes = differences(saved.data.model_dump(), config.data.model_dump())
    return any(key.startswith(_CHOOSING) for key in changes)
