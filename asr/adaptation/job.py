"""Adapt a published model to a corpus, for `asr.adapt` and `asr.adapt_model`."""

import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from asr.adaptation import finishing, keeping, language, models, planning, recipes, verdict
from asr.adaptation.baselines import Race, knows_language, sample_for
from asr.adaptation.corpus import Corpus, is_about_corpus
from asr.adaptation.errors import Scored, shared_by
from asr.adaptation.finishing import Kept, Trial
from asr.adaptation.installing import install_trained, install_untouched
from asr.adaptation.journal import Journal
from asr.adaptation.keeping import Keeping
from asr.adaptation.models import Model
from asr.adaptation.recipes import Plan
from asr.adaptation.request import PathLike, Request, open_journal
from asr.adaptation.stages import Stages, open_run
from asr.adaptation.training import Training
from asr.config.load import Overrides
from asr.distributed.cluster import Cluster
from asr.distributed.launcher import cluster_for_call, restoring_process_state
from asr.runs import adapted
from asr.runs.folder import RunFolder
from asr.support import defaults
from asr.support.errors import InputError
from asr.support.imports import import_extra
from asr.support.log import without_repeats
from asr.text.normalised import lacking_in
from asr.text.significance import FEWEST_BLOCKS


@dataclass(frozen=True)
class AdaptResult:
    folder: Path
    chosen: str  # The published model that the run is made from.
    method: str  # "untouched", "fine-tuned" or "new head".
    verdict: str
    result: dict[str, Any] = field(repr=False)  # The run's validation scores.
    baselines: dict[str, dict[str, Any]] = field(repr=False)  # The untouched models' scores.


def adapt_model(
    data: PathLike,
    output: PathLike,
    *,
    language: str | None = None,
    minutes: float = defaults.ADAPTING_MINUTES,
    models: Sequence[PathLike] = (),
    keep: PathLike | None = None,
    overrides: Overrides = (),
    world_size: int | None = None,
    overwrite: bool = False,
    disable_cuda: bool = False,
    timeout: float = defaults.TIMEOUT_SECONDS,
) -> AdaptResult:
    """Adapt as `asr.adapt` does with the flags of these names."""
    with restoring_process_state():
        request = Request.of(data, language, minutes, models, keep, overrides)
        size = default_world_size(disable_cuda) if world_size is None else world_size
        cluster = cluster_for_call(size, disable_cuda, timeout, trains=True)
        again = f"the same call of asr.adapt_model in {sys.argv[0] or 'Python'}"
        return adapt(request, Path(output), overwrite, cluster, again)


def default_world_size(disable_cuda: bool) -> int | None:
    return None if disable_cuda else torch.cuda.device_count() or None


def adapt(
    request: Request, output: Path, overwrite: bool, cluster: Cluster, again: str
) -> AdaptResult:
    """Adapt, or continue what was stopped. `again` tells the user how to do that."""
    import_extra("transformers", "transformers", "asr.adapt")
    if cluster.rank is not None:
        raise InputError(
            "asr.adapt starts its own ranks on one machine, so run it without torchrun or srun. "
            "For several machines, give the config that it prints to asr.train."
        )
    folder = RunFolder(output)
    if output.resolve() in map(Path, filter(None, [request.data, request.keep, *request.models])):
        raise InputError(f"{output} is an input of this command. Choose another --output.")
    with folder.locked(), without_repeats():
        journal = open_journal(folder, request, overwrite)
        if not folder.adaptation.exists():
            with models.offline_if_unreachable(request.models or [models.WHISPER]) as is_online:
                _Adaptation(request, folder, journal, cluster, is_online, again).run()
    stored = adapted.read(folder)
    parts = {key: stored[key] for key in ("chosen", "method", "result", "baselines")}
    return AdaptResult(output, verdict="\n".join(stored["verdict"]), **parts)


class _Adaptation:
    def __init__(
        self,
        request: Request,
        folder: RunFolder,
        journal: Journal,
        cluster: Cluster,
        is_online: bool,
        again: str,
    ) -> None:
        self.request, self.folder, self.journal, self.again = request, folder, journal, again
        self.corpus, self.kept = self._checked_corpora()
        self.stages = stages = Stages(folder.adapting.resolve(), journal, cluster, is_online)
        given = request.language or self.corpus.data.config.text.language
        self.language = language.settle(
            stages, self.corpus, given, request.models or [models.WHISPER]
        )
        stages.language = self.language.code
        self.race = Race(stages, self.corpus, self.language)

    def run(self) -> None:
        ranking = self._rank_baselines()
        scored = {model.name: self.race.scored[model.name] for model in ranking}
        self.outcome = outcome = verdict.Outcome(self.corpus, scored, self.stages.unused)
        outcome.is_unknown_language = bool(ranking) and not self._knows(ranking[0])
        plan = self._plan(ranking)
        if ranking and not outcome.is_unknown_language:  # The comparison needs the same utterances.
            count = sample_for(self.stages, self.corpus, ranking[0]).utterances
            count = self.journal.once("baseline's sample", lambda: count)
            scored[ranking[0].name] = self.race.score(ranking[0], count)
        self._remove_models_but([*(model.name for model in ranking[:1]), plan and plan.model])

        winner = self._train(plan) if plan else None
        plain = self._install(plan, winner, next(iter(ranking), None))
        # A language model of the new transcripts could harm the speech to keep.
        decoding = self.stages, self.folder, plain, outcome.rate, not self.kept
        self._finish(finishing.settle_decoding(*decoding))

    def _checked_corpora(self) -> tuple[Corpus, Corpus | None]:
        request, journal = self.request, self.journal
        corpus, kept = Corpus(request.data, request.overrides), None
        if request.keep:
            general = "data.on_error", "data.cache_dir", "data.num_workers", "seed"
            shared = [word for word in request.overrides if word.partition("=")[0] in general]
            kept = Corpus(request.keep, shared, keeping.HOLDOUT)
        corpora = [corpus, *filter(None, [kept])]

        def check() -> list[str]:
            for each in corpora:
                each.check(request.minutes)
            return [each.fingerprint for each in corpora]

        if journal.once("check", check) != [each.fingerprint for each in corpora]:
            raise InputError(
                f"The validation speech has changed since {self.folder} was begun, so its scores "
                "would not compare. Undo that change, or pass --overwrite to start afresh."
            )
        return corpus, kept

    def _models(self) -> list[Model]:
        names = self.request.models or models.suiting(self.language.spoken)
        return list(filter(None, map(self.stages.model, names)))

    def _rank_baselines(self) -> list[Model]:
        stages, race = self.stages, self.race

        def run_race() -> dict[str, Any]:
            ranking = race.run([model for model in self._models() if model.has_head])
            if not (ranking or any(not model.has_head for model in self._models())):
                raise models.no_model_error(stages.unused)
            counts = {model.name: len(race.scored[model.name].rows) for model in ranking}
            return {"utterances": counts, "unused": stages.unused}

        outcome = self.journal.once("race", run_race)
        ranking = [self._model(name) for name in outcome["utterances"]]
        stages.unused |= outcome["unused"]
        for model in ranking:
            race.score(model, outcome["utterances"][model.name])
        return ranking

    def _model(self, name: str) -> Model:
        if not (model := self.stages.model(name)):
            raise models.no_model_error({name: self.stages.unused[name]})
        return model

    def _knows(self, model: Model) -> bool:
        return knows_language(self.race.scored[model.name], self.corpus)

    def _plan(self, ranking: list[Model]) -> Plan | None:
        if (count := self.corpus.validation.utterances) < FEWEST_BLOCKS:
            self.outcome.why_untrained = f"{count} utterances of validation could show no gain"
            return None
        knowing = list(filter(self._knows, ranking))
        others = [*ranking, *(model for model in self._models() if not model.has_head)]
        choice = self.stages, self.corpus, self.kept, knowing, others
        stored = self.journal.once("plan", lambda: planning.most_promising(*choice))
        self.outcome.why_untrained = "there was too little time"
        return stored and Plan(*stored)

    def _remove_models_but(self, names: Sequence[str | None]) -> None:
        kept = [self.stages.folder_of(name) for name in names if name]
        for path in set(self.stages.folder.glob("models/*")) - set(kept):
            shutil.rmtree(path)

    def _train(self, plan: Plan) -> Trial | None:
        """Train, and return the weights that beat the best baseline, if any do."""
        stages, outcome, model = self.stages, self.outcome, self._model(plan.model)
        is_tuned = plan.method == recipes.FINE_TUNED
        guard = Keeping(stages, self.kept, model, self.corpus) if is_tuned and self.kept else None
        settings = self.corpus.sampled(validation=plan.validation)
        as_given = {"data.text.language": self.language.given}
        settings |= self.language.settings(model) if is_tuned else as_given
        before = guard and guard.before()
        settings |= {"data.mix": [guard.replay()]} if guard else {}
        overrides = [word for word in self.request.overrides if not is_about_corpus(word)]
        plan = plan._replace(settings=settings | plan.settings)
        self.training = training = Training(stages, plan, overrides, self.again)
        if not is_tuned:
            stages.download(model)
        parent = stages.converted(model.name) if is_tuned else None
        outcome.trainee = model.name
        outcome.trained = training.run(parent, stages.loading_seconds(model))

        kept = guard and before and Kept(guard.open(training.folder), before, guard.rate)
        trials = self._trials(is_tuned, kept or None)
        winner = finishing.best_blend(trials, kept or None, self.outcome.rate)
        outcome.has_forgotten = not finishing.is_allowed(trials[0], kept or None)
        outcome.attempt = winner if winner and not outcome.has_forgotten else trials[0]
        baseline = next(iter(outcome.baselines.values()), None)
        if not winner or (baseline and not self._beats(winner.validation, baseline)):
            return None
        if kept and winner.kept:
            outcome.kept = kept.summary(winner.kept)
        return winner

    def _trials(self, is_tuned: bool, kept: Kept | None) -> list[Trial]:
        stages, folder = self.stages, self.training.folder
        if not is_tuned:
            scored = stages.score("trained", lambda: open_run(folder, {}), stages.language)
            return [Trial(1, scored, None)]
        arguments = open_run(folder, {}), kept, self.outcome.rate, stages.language
        trials = stages.once("blends", finishing.try_blends, *arguments, self.journal.left)
        return [Trial(share, Scored(*new), old and Scored(*old)) for share, new, old in trials]

    def _beats(self, scored: Scored, baseline: Scored) -> bool:
        has_enough = len(shared_by(scored, baseline)) >= FEWEST_BLOCKS
        return has_enough and scored.lead_over(baseline, self.outcome.rate) > finishing.GAIN

    def _install(self, plan: Plan | None, winner: Trial | None, best: Model | None) -> Scored:
        """Put the winner, or else the best baseline, in the folder. Return its validation."""
        outcome, journal, folder = self.outcome, self.journal, self.folder
        if plan and winner:
            outcome.method, outcome.share = plan.method, winner.share
            outcome.chosen = journal.once("chosen", lambda: plan.model)
            source = RunFolder(self.training.folder)
            journal.once("weights", lambda: install_trained(source, winner, folder))
            return winner.validation._replace(seconds=plan.validation_seconds)
        if not best:
            raise InputError(f"No model has a head to score, and {outcome.why_untrained}.")
        outcome.chosen = journal.once("chosen", lambda: best.name)
        scored = outcome.baselines[best.name]
        settings = self.corpus.sampled(validation=len(scored.rows)) | self.language.settings(best)
        run = open_run(self.stages.converted(best.name), settings)
        journal.once("weights", lambda: install_untouched(run, folder))
        return scored

    def _finish(self, result: Scored) -> None:
        folder, outcome, scores = self.folder, self.outcome, result.scores
        outcome.additions = ["a language model of the transcripts"] * folder.search.exists()
        outcome.additions += ["calibrated confidences"] * folder.calibration.exists()
        if outcome.method == recipes.FINE_TUNED:
            letters = self.corpus.data.splits.whole("train").characters
            start = open_run(self.stages.converted(outcome.chosen), {})
            outcome.unlearned = lacking_in(letters, start.tokenizer.tokens)
        adapted.write(
            folder,
            baselines={name: scored.scores for name, scored in outcome.baselines.items()},
            chosen=outcome.chosen,
            method=outcome.method,
            share=outcome.share,
            language=self.language.given if outcome.is_unknown_language else self.language.code,
            result=scores,
            kept=outcome.kept,
            minutes=round(self.journal.spent / 60, 1),
            verdict=verdict.lines(outcome, result, folder.path),
        )
