"""The job that ranks a corpus by how likely each transcript is wrong."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from asr.config import Config
from asr.curation.suspicion import Judge, Suspicion, ranking
from asr.data.audio.clips import clip_of
from asr.data.batching.examples import CorpusExamples
from asr.data.corpus import exclusion, identity
from asr.data.corpus.corpus import Corpus
from asr.distributed.group import Group
from asr.distributed.signals import StopRequest
from asr.evaluation.trained_job import RouteOptions, TrainedJob
from asr.inference.window_encoder import Wanted
from asr.reporting.page.templates import fill
from asr.runs.outputs import check_outputs
from asr.support.errors import InputError
from asr.support.files import as_json, write_output, writing
from asr.text import mistakes


@dataclass(frozen=True)
class AuditOptions:
    split: str
    output: Path
    overwrite: bool
    best: bool
    min_score: float
    shown: int
    with_audio: bool
    is_new_corpus: bool
    route: RouteOptions
    inputs: Sequence[str | Path] = ()  # The files that the command line names.


class AuditJob(TrainedJob):
    def __init__(self, config: Config, folder: Path, options: AuditOptions) -> None:
        # What an earlier audit left out is judged anew.
        data = config.data.model_copy(update={"exclude": None})
        config = config.model_copy(update={"data": data})
        super().__init__(config, folder, options.split, options.is_new_corpus, options.route)
        self.options = options
        stem = options.output.with_suffix("")
        self._page, self._list = Path(f"{stem}.html"), Path(f"{stem}.exclude.txt")

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        output = self.options.output
        if output.is_dir() or output in (self._page, self._list):
            raise InputError(f"--output {output} must name a file such as audit.jsonl.")
        outputs = [output, self._page, self._list]
        check_outputs(outputs, self.options.overwrite, self.options.inputs)
        self.open_scored_data()
        check_outputs(outputs, True, self.inputs())
        self.data.utterance_splits("asr.audit")
        self.read_weights(self.options.best)
        with writing(output):
            output.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=output.parent).close()
        yield

    @torch.no_grad()
    def score(self, group: Group, stop: StopRequest) -> None:
        system, scorer = self.system_and_scorer(group, stop)
        judge = Judge(system.criterion, self.data.preprocessor)
        plan, wanted = scorer.plan(self.split), Wanted(scores=True, emissions=True)
        with group.watched():
            for example in scorer.decode(system, plan, judge.add, "Auditing", wanted=wanted):
                judge.add_unreadable(example)
            found = [suspicion for share in group.gather(judge.suspicions) for suspicion in share]
        if group.rank == 0:
            examples = self.data.examples(self.split)
            assert isinstance(examples, CorpusExamples)
            self._write(ranking(found, examples.corpus.seconds), examples.corpus)

    def _write(self, ranked: list[Suspicion], corpus: Corpus) -> None:
        options = self.options
        write_output(options.output, (as_json(_row(own, corpus)) for own in ranked))
        suspects = [own.position for own in ranked if own.score >= options.min_score]
        write_output(self._list, (exclusion.as_line(corpus, position) for position in suspects))
        shown = ranked[: options.shown]
        split = mistakes.counted_and_shown(own.reference for own in shown)[1]
        rows = [
            _row(own, corpus)
            | {"alignment": mistakes.align(own.reference, own.hypothesis, split)}
            | {"clip": clip_of(corpus[own.position].audio) if options.with_audio else None}
            for own in shown
        ]
        names = {"corpus": self.config.data.data_path, "run": self.folder, "list_name": self._list}
        counts = {"total": len(ranked), "excluded": len(suspects), "min_score": options.min_score}
        write_output(self._page, fill("audit.html", rows=rows, **names, **counts))
        print(
            f"{options.output} ranks {len(ranked):,} transcripts, the most suspect first. "
            f"Listen to them in {self._page}.\n{self._list} lists the {len(suspects):,} with a "
            f"score of {options.min_score:g} or more, for data.exclude."
        )


def _row(suspicion: Suspicion, corpus: Corpus) -> dict[str, Any]:
    utterance = corpus[suspicion.position]
    row = {"id": utterance.id, **suspicion._asdict(), "origin": utterance.origin}
    row["identity"] = identity.as_text(corpus.identity_of(row.pop("position")))
    if not suspicion.error:
        del row["error"]
    return row
