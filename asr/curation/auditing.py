"""Rank a corpus's transcripts by how much better the model's own hypothesis fits the audio.

A loss alone is high for hard audio too, which no text fits. The difference of two losses is not.
A model soon learns to emit nothing where its training text lacks words, so a text that is short for
its audio is suspect as well.
"""

import itertools
import math
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy import ndarray

from asr.curation.regret import judge_for
from asr.data.audio.clips import encode_clip
from asr.data.batching.examples import CorpusExamples, Example
from asr.data.corpus import exclusion, identity
from asr.data.corpus.corpus import Corpus
from asr.data.corpus.splits import EVERYTHING
from asr.distributed.group import Group
from asr.evaluation.scoring import Scorer
from asr.inference.route import Decoded, InferenceOptions
from asr.reporting.page import fill
from asr.runs.outputs import check_outputs
from asr.runs.run import Run
from asr.support.errors import InputError
from asr.support.files import as_json, write_output, writing
from asr.tasks.task import Weights
from asr.text import mistakes

CERTAIN = 1000.0  # The score of audio that cannot be read, or that is too short for its text.
# Pauses and slow speech make a text sparse too, so this alone must not exclude it.
MAX_SPARSENESS = 4.0
_SPREAD_PER_MAD = 1.4826  # A normal distribution's deviation over its median absolute one.
_LEAST_SPREAD = 0.5  # For a corpus that is too small or too even to tell.


class Suspicion(NamedTuple):
    position: int  # The utterance's index in its split.
    reference: str
    hypothesis: str
    score: float
    regret: float = 0.0  # The difference of the losses, in nats.
    sparseness: float = 0.0  # By how many standard deviations beyond one the text is too short.
    error: str = ""


@dataclass(frozen=True, kw_only=True)
class AuditOptions(InferenceOptions):
    output: Path
    split: str | None
    min_suspicion: float
    top: int
    no_audio: bool


class Audit:
    """The job of `asr.audit`. Each rank calls it with its group."""

    def __init__(self, run: Run, options: AuditOptions) -> None:
        self.run, self.options = run, options
        self.split = options.split or (EVERYTHING if run.is_new_corpus else "train")
        stem = options.output.with_suffix("")
        self._page, self._list = Path(f"{stem}.html"), Path(f"{stem}.exclude.txt")

    @torch.no_grad()
    def __call__(self, group: Group) -> None:
        weights = group.prepare(self._check, lambda _: self.run.open_split(self.split))
        task = self.run.task(*weights).place_on(group.device)
        scorer = Scorer.for_run(self.run, self.split, self.options, group)
        judge, plan = judge_for(task), scorer.plan(self.split)
        suspicions: list[Suspicion] = []

        def visit(example: Example, decoded: Decoded) -> None:
            suspicions.append(_suspicion(example, *judge(example, decoded)))

        with group.watched():
            for example in scorer.decode(task, plan, visit, "Auditing", wanted=judge.wanted):
                names = example.position, example.reference, ""
                suspicions.append(Suspicion(*names, CERTAIN, error=example.error or ""))
            gathered = list(itertools.chain(*group.gather(suspicions)))
        if group.rank == 0:
            corpus = cast(CorpusExamples, plan.examples).corpus
            self._write(ranking(gathered, corpus.seconds), corpus)

    def _check(self) -> tuple[Weights, Path]:
        run, output = self.run, self.options.output
        if output.is_dir() or output in (self._page, self._list):
            raise InputError(f"--output {output} must name a file such as audit.jsonl.")
        outputs = [output, self._page, self._list]
        check_outputs(outputs, self.options.overwrite, self.options.inputs)
        run.data.utterance_splits("asr.audit")
        run.open_split(self.split)
        check_outputs(outputs, True, [*run.data.inputs(), run.config.decode.lm])
        weights = run.weights(best=not self.options.load_last)
        with writing(output):
            output.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=output.parent).close()
        return weights

    def _write(self, ranked: list[Suspicion], corpus: Corpus) -> None:
        options = self.options
        write_output(options.output, (as_json(_row(entry, corpus)) for entry in ranked))
        suspects = [entry.position for entry in ranked if entry.score >= options.min_suspicion]
        write_output(self._list, (exclusion.as_line(corpus, position) for position in suspects))
        shown = ranked[: options.top]
        split = mistakes.choose_splitters(entry.reference for entry in shown)[1]
        rows = [
            _row(entry, corpus)
            | {"alignment": mistakes.align(entry.reference, entry.hypothesis, split)}
            | {"clip": None if options.no_audio else encode_clip(corpus[entry.position].audio)}
            for entry in shown
        ]
        names = {"corpus": self.run.config.data.data_path, "run": self.run.folder}
        counts = {"total": len(ranked), "excluded": len(suspects), "least": options.min_suspicion}
        page = fill("audit.html", rows=rows, list_name=self._list, **names, **counts)
        write_output(self._page, page)
        review = ["asr", "serve", "--checkpoint_path", str(self.run.folder.path)]
        review += ["--review", str(options.output)]
        print(
            f"{options.output} ranks {len(ranked):,} transcripts, the most suspect first. "
            f"Listen to them in {self._page}.\n{self._list} lists the {len(suspects):,} with a "
            f"score of {options.min_suspicion:g} or more, for data.exclude.\nTo correct them: "
            f"{shlex.join(review)}"
        )


def _row(suspicion: Suspicion, corpus: Corpus) -> dict[str, Any]:
    utterance = corpus[suspicion.position]
    row = {"id": utterance.id, **suspicion._asdict(), "origin": utterance.origin}
    row["identity"] = identity.as_text(corpus.identity_of(row.pop("position")))
    row |= {"text": utterance.text, "audio": utterance.audio._asdict()}
    if not suspicion.error:
        del row["error"]
    return row


def _suspicion(example: Example, regret: float, hypothesis: str) -> Suspicion:
    names = example.position, example.reference, hypothesis
    if not math.isfinite(regret):
        return Suspicion(*names, CERTAIN, error="The text is too long for the audio.")
    score = regret / math.sqrt(max(len(example.reference), len(hypothesis), 1))
    return Suspicion(*names, round(score, 3), round(regret, 3))


def ranking(suspicions: Sequence[Suspicion], seconds: ndarray) -> list[Suspicion]:
    """Add sparseness to the scores, and sort the highest first. `seconds` goes by position."""
    judged = [entry for entry in suspicions if not entry.error]
    letters = np.array([len(entry.reference) for entry in judged])
    sparseness = _sparseness(letters, seconds[[entry.position for entry in judged]])
    scored = [
        entry._replace(score=round(entry.score + sparse, 3), sparseness=round(sparse, 3))
        for entry, sparse in zip(judged, sparseness.tolist())
    ]
    scored += [entry for entry in suspicions if entry.error]
    return sorted(scored, key=lambda entry: (-entry.score, entry.position))


def _sparseness(letters: ndarray, seconds: ndarray) -> ndarray:
    """Measure how short each text is for its audio, by medians, which wrong texts hardly move."""
    if not len(letters):
        return letters
    expected = np.median(letters / seconds) * seconds
    missing = (expected - letters) / np.sqrt(expected + 1)
    spread = max(_SPREAD_PER_MAD * np.median(abs(missing)), _LEAST_SPREAD)
    return np.clip(missing / spread - 1, 0, MAX_SPARSENESS)
