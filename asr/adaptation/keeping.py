"""Guard the speech of `--keep`: one part is scored before and after, and the other is replayed.

The replayed part has the starting model's own transcripts. Its references may be in another style,
such as all capitals, which the model would otherwise learn.
"""

import shutil
from pathlib import Path
from typing import Any

from asr.adaptation.corpus import Corpus, describe
from asr.adaptation.errors import Scored
from asr.adaptation.models import Model
from asr.adaptation.stages import Stages, open_run
from asr.data.corpus import shards
from asr.data.utterance import ModelLabelled, Utterance
from asr.distributed.group import Group
from asr.evaluation.blending import ScoredSplit
from asr.runs.run import Run
from asr.support.files import writing
from asr.support.log import log

HOLDOUT = 0.5
_PASS_SHARE = 0.04  # Of the time, for scoring it once, and for transcribing what is replayed.
_FEWEST, _MOST = 24, 3000
_REPLAYED_SHARE, _MOST_REPEATS = 0.15, 4  # The share is of the new speech's length.


class Keeping:
    def __init__(self, stages: Stages, kept: Corpus, model: Model, corpus: Corpus) -> None:
        self._stages, self._kept, self._model, self.rate = stages, kept, model, kept.rate
        self._wanted = _REPLAYED_SHARE * corpus.train.seconds
        counts = stages.journal.once(f"keep {model.name}", self._counts)
        self.scored, self.replayed = kept.validation.first(counts[0]), kept.train.first(counts[1])
        self.weight = round(min(max(self._wanted / self.replayed.seconds, 1), _MOST_REPEATS), 1)
        self.pass_seconds = stages.scoring_seconds(model, self.scored)

    def open(self, folder: Path) -> Run:
        """Open a run with the speech to keep as its corpus."""
        counts = {"train": self.replayed.utterances, "validation": self.scored.utterances}
        settings = self._kept.sampled(**counts) | {"data.text.language": None}
        run = open_run(folder, settings, data=self._kept.data.config.data_path)
        run.history = run.history._replace(holdout=None)
        return run

    def before(self) -> Scored:
        def run() -> Run:
            log.info(f"Scoring {describe(self.scored)} of the speech to keep.")
            return self.open(self._stages.converted(self._model.name))

        output = self._stages.folder / "scores/kept"
        return self._stages.score("kept before", run, None, output=output)

    def replay(self) -> dict[str, Any]:
        """Write the speech to replay as shards, and return their entry of `data.mix`."""
        stages, folder = self._stages, self._stages.folder / "replay"

        def write() -> None:
            log.info(f"Transcribing {describe(self.replayed)} of the speech to keep, to replay it.")
            stages.launch(_write_shards, self.open(stages.converted(self._model.name)), folder)

        stages.journal.once("replay", write)
        return {"dataset": "webdataset", "data_path": str(folder), "weight": self.weight}

    def _counts(self) -> list[int]:
        kept, stages = self._kept, self._stages
        scored, replayed = (
            stages.affordable(size, stages.scoring_seconds(self._model, size), _PASS_SHARE)
            for size in (kept.validation, kept.train)
        )
        wanted = int(kept.train.utterances * self._wanted / kept.train.seconds) + 1
        return [min(max(scored, _FEWEST), _MOST), min(max(replayed, _FEWEST), wanted)]


def _write_shards(run: Run, folder: Path, group: Group) -> None:
    tally = ScoredSplit(run, "train", group).tally(*run.weights(), "Transcribing")
    if group.rank:
        return
    corpus = run.data.splits.without_repeats(run.data.splits.usable("train"), "train")

    def labelled(position: int) -> Utterance:
        row, utterance = tally.transcripts[position], corpus[position]
        language = row.language.code if row.language else utterance.language
        return ModelLabelled(*utterance._replace(text=row.hypothesis, language=language))

    with writing(folder):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        paths = shards.write_split(corpus, folder, "train", _MOST, True, labelled)
        shards.write_listing(folder, {"train": paths})
