"""The job that ranks a corpus by how likely each transcript is wrong."""

import itertools
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch

from asr.curation.suspicion import Judge, Suspicion, ranking
from asr.data.audio.clips import encode_clip
from asr.data.batching.examples import CorpusExamples
from asr.data.corpus import exclusion, identity
from asr.data.corpus.corpus import Corpus
from asr.data.corpus.splits import EVERYTHING
from asr.distributed.group import Group
from asr.evaluation.scoring import Scorer
from asr.inference.route import InferenceOptions
from asr.reporting.page import fill
from asr.runs.outputs import check_outputs
from asr.runs.run import Run
from asr.support.errors import InputError
from asr.support.files import as_json, write_output, writing
from asr.tasks.task import Wanted, Weights
from asr.text import mistakes


@dataclass(frozen=True, kw_only=True)
class AuditOptions(InferenceOptions):
    output: Path
    split: str | None
    min_suspicion: float
    top: int
    no_audio: bool


class Audit:
    """An instance is the job, which each rank calls with its group."""

    def __init__(self, run: Run, options: AuditOptions) -> None:
        self.run, self.options = run, options
        self.split = options.split or (EVERYTHING if run.is_new_corpus else "train")
        stem = options.output.with_suffix("")
        self._page, self._list = Path(f"{stem}.html"), Path(f"{stem}.exclude.txt")

    @torch.no_grad()
    def __call__(self, group: Group) -> None:
        weights = group.prepare(self._check, lambda _: self.run.open_split(self.split))
        task = self.run.task(*weights).place_on(group.device)
        scorer, judge = Scorer.for_run(self.run, self.split, self.options, group), Judge(task)
        plan, wanted = scorer.plan(self.split), Wanted(scores=True, emissions=True)
        with group.watched():
            for example in scorer.decode(task, plan, judge.add, "Auditing", wanted=wanted):
                judge.add_unreadable(example)
            suspicions = list(itertools.chain(*group.gather(judge.suspicions)))
        if group.rank == 0:
            corpus = cast(CorpusExamples, plan.examples).corpus
            self._write(ranking(suspicions, corpus.seconds), corpus)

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
        write_output(options.output, (as_json(_row(own, corpus)) for own in ranked))
        suspects = [own.position for own in ranked if own.score >= options.min_suspicion]
        write_output(self._list, (exclusion.as_line(corpus, position) for position in suspects))
        shown = ranked[: options.top]
        split = mistakes.choose_splitters(own.reference for own in shown)[1]
        rows = [
            _row(own, corpus)
            | {"alignment": mistakes.align(own.reference, own.hypothesis, split)}
            | {"clip": None if options.no_audio else encode_clip(corpus[own.position].audio)}
            for own in shown
        ]
        names = {"corpus": self.run.config.data.data_path, "run": self.run.folder}
        counts = {"total": len(ranked), "excluded": len(suspects), "least": options.min_suspicion}
        write_output(
            self._page, fill("audit.html", rows=rows, list_name=self._list, **names, **counts)
        )
        print(
            f"{options.output} ranks {len(ranked):,} transcripts, the most suspect first. "
            f"Listen to them in {self._page}.\n{self._list} lists the {len(suspects):,} with a "
            f"score of {options.min_suspicion:g} or more, for data.exclude."
        )


def _row(suspicion: Suspicion, corpus: Corpus) -> dict[str, Any]:
    utterance = corpus[suspicion.position]
    row = {"id": utterance.id, **suspicion._asdict(), "origin": utterance.origin}
    row["identity"] = identity.as_text(corpus.identity_of(row.pop("position")))
    if not suspicion.error:
        del row["error"]
    return row
