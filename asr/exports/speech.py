"""Score an export on real speech, through the scoring loop and the windows of `asr.evaluate`."""

import functools
from dataclasses import replace

import numpy as np

from asr.config import Config
from asr.data import audio
from asr.data.batching.examples import CorpusExamples, Example
from asr.data.batching.plan import Plan
from asr.data.batching.shapes import window_seconds_for
from asr.distributed.cluster import Cluster
from asr.distributed.group import Group
from asr.distributed.signals import StopRequest
from asr.evaluation.scoring import RouteSettings, Scorer, Scores
from asr.exports.base import SourceRun, Transcriber
from asr.inference.route import Decoded
from asr.runs import lineage, training_text
from asr.system import components
from asr.system.feeding import DataFault
from asr.text.scripts import join_texts


class Speech:
    def __init__(self, source: SourceRun, config: Config, split: str | None) -> None:
        """By default it is the first validation set. Raise `InputError` if it cannot be read."""
        history = None if split else lineage.load(source.run)
        config = config.without_feature_cache()
        data = components.open_data(config, source.preprocessor, history)
        data.utterance_splits("A check")
        window_seconds = window_seconds_for(training_text.load(source.run).longest_seconds)
        group, settings = Group(Cluster(use_cuda=False)), RouteSettings(window_seconds)
        self._source, self._scorer = source, Scorer(config, data, group, StopRequest(), settings)
        self._updates = self._scorer.plan(split or config.evaluation.validation_sets[0])
        assert isinstance(self._updates.examples, CorpusExamples)
        self._corpus = self._updates.examples.corpus
        self._readable = np.flatnonzero(~np.isnan(self._corpus.seconds))
        audio.probe(self._corpus[self._readable[0] if len(self._readable) else 0].audio)

    def rates(self, transcribe: Transcriber | None, most: int = 0, task: str = "") -> Scores:
        """The error rates of a runtime, or with None of the run itself, on `most` utterances."""
        chosen = self._readable[:: -(-len(self._readable) // most) if most else 1]
        bounds = np.arange(len(chosen))[:, None] + [0, 1]
        updates = replace(self._updates, plan=Plan(chosen, chosen, bounds))
        rewrite = transcribe and functools.partial(self._in_runtime, transcribe)
        try:
            tally = self._scorer.score(self._source.system, updates, task=task, transcribe=rewrite)
        except DataFault as fault:
            raise fault.error from None
        return tally.counts.summary()

    def _in_runtime(self, transcribe: Transcriber, example: Example, decoded: Decoded) -> str:
        """The runtime gets a recording of one window whole, and a longer one passage by passage."""
        whole, rate = self._corpus[example.position].audio, self._source.sample_rate
        spans = [passage.times[[0, -1], [0, 1]].tolist() for passage in decoded]
        if decoded.whole:
            return transcribe(audio.load(whole, rate))
        whole = whole._replace(kind="file") if whole.kind == "head" else whole
        parts = (
            whole._replace(
                offset_seconds=whole.offset_seconds + start, duration_seconds=end - start
            )
            for start, end in spans
            if end > start
        )
        return join_texts(transcribe(audio.load(part, rate)) for part in parts)
