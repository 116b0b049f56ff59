"""Evaluate a trained run on a split, for `asr.evaluate` and `asr.score`."""

import collections
import contextlib
import functools
import itertools
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from asr.config.load import Overrides, as_overrides
from asr.data.corpus.splits import EVERYTHING, label
from asr.data.hashing import digest
from asr.decoding.confidence import Calibration, Evidence, confidences, quality
from asr.decoding.hotwords import read_hotwords
from asr.decoding.search import BeamSearch
from asr.distributed.group import Group
from asr.distributed.launcher import cluster_for_call, launch, restoring_process_state
from asr.evaluation import tuning
from asr.evaluation.analysis import describe_data, result_files, unedited_folder, write_results
from asr.evaluation.meters import Tally
from asr.evaluation.scoring import Scorer, Scores, log_omissions
from asr.inference.route import InferenceOptions
from asr.reporting import EvaluationFolder, lines, mistakes
from asr.runs import tuned
from asr.runs.run import Run
from asr.runs.search import RunSearch
from asr.runs.weights import fingerprint
from asr.support import defaults
from asr.support.errors import InputError, shortlist
from asr.support.files import read_json, writing
from asr.support.log import log
from asr.tasks.task import Weights
from asr.text.fitting import TextFitter
from asr.text.mistakes import Rewrite, hotword_error_rates, right_words
from asr.text.normalised import differ_in_style, normaliser_for

_PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass(frozen=True)
class EvaluationOptions(InferenceOptions):
    split: str | None = None
    tune: bool = False
    save: bool = False
    calibrate: bool = False
    chunk_seconds: float | None = None


def score(
    checkpoint_path: str | os.PathLike[str],
    split: str | None = None,
    overrides: Overrides = (),
    world_size: int | None = None,
    *,
    data: str | os.PathLike[str] | None = None,
    beam: bool | None = None,
    load_last: bool = False,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    trust_code: bool = False,
    disable_cuda: bool = False,
    timeout: float = defaults.TIMEOUT_SECONDS,
) -> dict[str, Any]:
    """Evaluate as `asr.evaluate` does with the flags of these names, and return its summary."""
    with restoring_process_state():
        corpus = None if data is None else os.fspath(data)
        run = Run.open(checkpoint_path, as_overrides(overrides), trust_code=trust_code, data=corpus)
        folder = Path(output) if output else None
        options = EvaluationOptions(
            split=split, beam=beam, load_last=load_last, output=folder, overwrite=overwrite
        )
        job = functools.partial(evaluate, run, options)
        return launch(job, cluster_for_call(world_size, disable_cuda, timeout))


def evaluate(run: Run, options: EvaluationOptions, group: Group) -> Scores | None:
    """Score a split as one rank. Rank 0 writes the results, and returns the summary."""
    evaluation = Evaluation(run, options, group)
    group.prepare(evaluation.check, evaluation.load)
    with group.watched():
        tally, scores = evaluation.score()
    return evaluation.report(tally, scores) if group.rank == 0 else None


class Evaluation:
    def __init__(self, run: Run, options: EvaluationOptions, group: Group) -> None:
        self.run, self.options, self.group = run, options, group
        self.split = options.split or (EVERYTHING if run.is_new_corpus else "validation")
        self.validation = run.config.evaluation.validation_sets[0]
        self.is_as_tuned = options.beam is not False and bool(run.tuned_search)
        self.beam: BeamSearch | None = None
        self._tuning: dict[str, Any] | None = None

    def check(self) -> tuple[Weights, Path]:
        """Check all input, and read the weights once, since a run in progress may replace them."""
        run, options = self.run, self.options
        if self.is_as_tuned:
            log.info("Searching as the run was tuned. --no_beam takes the best path.")
        self._open_data()
        self.output = options.output or self._default_output()
        inputs = itertools.chain(options.inputs, run.data.inputs(), [run.config.decode.lm])
        result_files(self.output).check(options.overwrite, inputs)
        self.load(weights := run.weights(best=not options.load_last))
        if options.save or options.calibrate:
            with writing(run.folder.path, advice="Copy the run to a folder that you can write to."):
                tempfile.TemporaryFile(dir=run.folder.path).close()
        with writing(self.output, advice="Give a folder that you can write to as --output."):
            self.output.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.output).close()
        return weights

    def load(self, weights: tuple[Weights, Path]) -> None:
        run, options = self.run, self.options
        if self.group.rank:
            self._open_data()
        self.task = task = run.task(*weights).place_on(self.group.device)
        if options.chunk_seconds is not None:
            task.set_chunk_size(options.chunk_seconds)
        is_beam = bool(options.beam or self.is_as_tuned)
        self.calibration = tuned.load_calibration(run.folder, task, is_beam, options.calibrate)
        if is_beam:
            self._search, path = RunSearch(run, may_estimate=True), options.hotwords
            hotwords = read_hotwords(path, TextFitter(run.tokenizer)) if path else {}
            self.beam = self._search.beam(task).with_hotwords(hotwords)
            if options.tune and not self.beam.has_weights:
                raise task.unsupported("The search that --tune tunes")
            if hotwords and None not in hotwords:
                self._check_hotword_ids(set(hotwords))
        self._basis = {"weights": fingerprint(weights[0]), "tuned_on_this_data": self._is_fitted()}

    def score(self) -> tuple[Tally, Scores]:
        options, task = self.options, self.task
        settings: Scores = {"precision": _PRECISIONS[task.dtype], **self._basis}
        settings |= {key: getattr(options, key) for key in ("window_seconds", "vad")}
        if task.chunking and task.chunk_frames:
            settings["chunk_seconds"] = round(task.chunk_frames * task.chunking.frame_seconds, 6)
        if self.beam:
            self.beam = self._tuned(self.beam) if options.tune else self.beam
            settings["decode"] = self.beam.config.model_dump()
        tally = self._tally(self.split)
        if options.calibrate:
            is_validation = self.split == self.validation
            self._calibrate(tally if is_validation else self._tally(self.validation))
        if self.calibration:
            judged = _judged_words(tally, self._rewrite(tally))
            settings["confidence"] = _confidence_quality(self.calibration, *judged)
        if languages := collections.Counter(r.language for r in tally.transcripts if r.language):
            counted = languages.most_common()
            settings["languages"] = [name.as_row() | {"utterances": n} for name, n in counted]
        known = {key: value for key, value in settings.items() if value is not None}
        return tally, self.scorer.summary(tally) | known

    def report(self, tally: Tally, scores: Scores) -> Scores:
        log_omissions(tally, self.split)
        if self.beam and self.beam.hotwords:
            texts = [(row.reference, row.hypothesis) for row in tally.transcripts]
            listed = (self.beam.hotwords_for(row.id) for row in tally.transcripts)
            scores["hotwords"] = hotword_error_rates(texts, listed, self._rewrite(tally))
        analysis = write_results(
            self.output, self.run.data, self.split, tally, scores, self._tuning
        )
        print(f"{analysis['split']}: {lines.scores(tally.counts)}")
        if line := lines.normalised(scores, "the rest is of normalised text"):
            print(line)
        if languages := scores.get("languages"):
            named = "{language} ({language_source}) for {utterances:,}".format_map
            print(f"Languages: {shortlist(map(named, languages))}.")
        for caveat in lines.caveats(analysis):
            print(f"This score is flattered: {caveat}.")
        for name in self.scorer.metrics:
            print(f"{name}: {scores[name]:.3f}")
        print(mistakes.describe(analysis))
        if isinstance(scores.get("hotwords"), dict):
            print(mistakes.describe_hotwords(scores["hotwords"]))
        if isinstance(scores.get("confidence"), dict):
            print(mistakes.describe_confidences(scores["confidence"]))
        print(f"The transcripts of {tally.counts.utterances:,} utterances are in {self.output}.")
        return read_json(EvaluationFolder(self.output).summary)

    def _open_data(self) -> None:
        self.scorer = Scorer.for_run(self.run, self.split, self.options, self.group)
        if self.options.tune or self.options.calibrate:
            self.run.data.check_validation_splits([self.validation])
            self.run.data.examples(self.validation)

    def _default_output(self) -> Path:
        """Choose the split's folder in the run, unless that has other data's or edited results."""
        run, scored = self.run, describe_data(self.run.data, self.split)
        folder = run.folder.evaluation(scored["split"])
        summary, is_taken = EvaluationFolder(folder).summary, run.is_new_corpus
        if not is_taken and run.is_other_data(self.split) and summary.exists():
            is_taken = True
            with contextlib.suppress(InputError, AttributeError, LookupError, TypeError):
                is_taken = not scored.items() <= read_json(summary)["data"].items()
        if is_taken:
            corpus = f"{Path(scored['path']).name}-{digest(scored)[:8]}"
            folder = folder.with_name(f"{folder.name}-{corpus}")
        return folder if self.options.overwrite else unedited_folder(folder)

    def _check_hotword_ids(self, listed: set[str | None]) -> None:
        ids = [utterance.id for utterance in self.run.data.utterances(self.split)]
        if missing := [name for name in ids if name not in listed]:
            fault = f"{self.options.hotwords} has no list for {shortlist(missing)}."
            if len(missing) == len(ids):
                raise InputError(f"{fault} Give each line the id of its utterance.")
            log.warning(f"{fault} They are searched without hotwords.")

    def _is_fitted(self) -> bool:
        """Say whether the search is tuned, or the confidences calibrated, on any scored audio."""
        run, options, fitted = self.run, self.options, []
        if options.tune or options.calibrate:
            fitted.append(tuned.fitted_data(run.data, self.validation))
        stored = [tuned.read_fitted_data(run.folder.search)] if self.is_as_tuned else []
        if self.calibration and not options.calibrate:
            stored.append(tuned.read_fitted_data(run.folder.calibration, bool(self.beam)))
        if None in stored and self.split == self.validation and not run.is_other_data(self.split):
            return True  # A file that does not name its data was fitted on the validation split.
        fitted += filter(None, stored)
        return any(tuned.overlaps(entry, run.data, self.split) for entry in fitted)

    def _tuned(self, beam: BeamSearch) -> BeamSearch:
        beam, self._tuning = tuning.tune(beam, self.task, self.scorer, self.validation)
        if beam.vocabulary.lm and not beam.needs_lm:
            log.info("The search is best without this language model.")
        if self.group.rank == 0 and self.options.save:
            run, lm = self.run, self._search.lm_path if beam.needs_lm else None
            fitted = tuned.fitted_data(run.data, self.validation)
            tuned.save_search(run.folder, beam.config, lm, fitted)
            log.info(f"{run.folder} now searches so by default.")
        return beam

    def _tally(self, split: str) -> Tally:
        with_evidence = bool(self.calibration or self.options.calibrate)
        plan, title = self.scorer.plan(split), f"Scoring {label(split)}"
        return self.scorer.score(self.task, plan, self.beam, title, with_evidence)

    def _rewrite(self, tally: Tally) -> Rewrite:
        """Return the normaliser if the texts differ in style, or every word would be wrong."""
        rows = tally.transcripts
        if differ_in_style((row.reference for row in rows), (row.hypothesis for row in rows)):
            return functools.cache(normaliser_for(self.run.config.data.text.language).apply)
        return str

    def _calibrate(self, tally: Tally) -> None:
        run, (evidence, is_right) = self.run, _judged_words(tally, self._rewrite(tally))
        self.calibration = Calibration.fit(evidence, is_right) if len(is_right) else None
        if not self.calibration:
            log.warning(f"The run writes no word on {self.validation}, so nothing is calibrated.")
        elif self.group.rank == 0:
            fitted = tuned.fitted_data(run.data, self.validation)
            tuned.save_calibration(run.folder, self.task, bool(self.beam), self.calibration, fitted)
            log.info(f"{run.folder} now keeps confidences calibrated on {self.validation}.")


def _judged_words(tally: Tally, rewrite: Rewrite) -> tuple[ndarray, ndarray]:
    """Return the evidence [words, fields] for each hypothesis word, and whether it is right."""
    rows = tally.transcripts
    verdicts = (right_words(row.reference, row.hypothesis, rewrite) for row in rows)
    is_right = np.fromiter(itertools.chain.from_iterable(verdicts), bool)
    evidence = [row.evidence.ravel() for row in rows if row.evidence is not None]
    table = np.concatenate([np.empty(0, np.float32), *evidence])
    return table.reshape(-1, len(Evidence._fields)), is_right


def _confidence_quality(calibration: Calibration, evidence: ndarray, is_right: ndarray) -> Scores:
    return {
        "words": len(is_right),
        "wrong": int((~is_right).sum()),
        **quality(confidences(evidence, calibration), is_right),
        "uncalibrated": quality(confidences(evidence, None), is_right),
    }
