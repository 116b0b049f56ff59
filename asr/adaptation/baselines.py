"""Find the best untouched model, on samples of validation that grow until one stands out."""

from collections.abc import Sequence

from asr.adaptation.corpus import Corpus, Size
from asr.adaptation.errors import Scored
from asr.adaptation.language import Language
from asr.adaptation.models import Model
from asr.adaptation.stages import Stages
from asr.support.errors import InputError
from asr.support.log import log

FIRST_SAMPLE = 24
_FEWEST, _MOST, _GROWTH = 8, 3000, 4  # In utterances, and the factor from one sample to the next.
# Shares of the time. One more model is worth more while the best so far is poor.
_PASS_SHARE, _TRIAL_SHARE, _TRIAL_SHARE_IF_POOR, _RACE_SHARE = 0.07, 0.04, 0.15, 0.35
_POOR = {"wer": 20, "cer": 10}
_UNKNOWN = {"wer": 80, "cer": 50}  # A model with this many errors does not know the language.
_CLEAR_LEAD = 2  # In standard errors.


def validation_size(stages: Stages, corpus: Corpus, seconds: float) -> Size:
    """Choose the part of validation to score again and again, if all of it takes `seconds`."""
    affordable = stages.affordable(corpus.validation, seconds, _PASS_SHARE)
    return corpus.validation.first(min(max(affordable, FIRST_SAMPLE), _MOST))


def sample_for(stages: Stages, corpus: Corpus, model: Model) -> Size:
    return validation_size(stages, corpus, stages.scoring_seconds(model, corpus.validation))


def knows_language(scored: Scored, corpus: Corpus) -> bool:
    return scored.rate(corpus.rate) < _UNKNOWN[corpus.rate]


class Race:
    def __init__(self, stages: Stages, corpus: Corpus, language: Language) -> None:
        self.stages, self.corpus, self.language = stages, corpus, language
        self.scored: dict[str, Scored] = {}  # Each model's result on its largest sample.

    def run(self, models: Sequence[Model]) -> list[Model]:
        """Return the models that were scored, the best first."""
        corpus, rate = self.corpus, self.corpus.rate
        contenders, losers = [model for model in models if self._try(model)], list[Model]()
        while contenders:
            contenders = self._ranked(contenders, rate)
            best = self.scored[contenders[0].name]
            beaten = [
                m for m in contenders if best.lead_over(self.scored[m.name], rate) > _CLEAR_LEAD
            ]
            contenders, losers = [m for m in contenders if m not in beaten], beaten + losers
            count, rivals = self._next_round(contenders)
            if len(rivals) < 2 or not knows_language(best, corpus):
                break
            contenders, losers = rivals, [m for m in contenders if m not in rivals] + losers
            for model in rivals:
                self.score(model, count)
        if any(knows_language(scored, corpus) for scored in self.scored.values()):
            return contenders + losers
        return self._ranked(contenders + losers, "cer")  # Nearly each of their words is wrong.

    def _ranked(self, models: list[Model], rate: str) -> list[Model]:
        common = [self.scored[model.name] for model in models]
        return sorted(models, key=lambda model: self.scored[model.name].rate(rate, *common))

    def score(self, model: Model, count: int) -> Scored:
        if model.name not in self.scored or count > len(self.scored[model.name].rows):
            settings, rate = self.language.settings(model), self.corpus.rate
            scored = self.stages.score_untouched(model, self.corpus, count, settings)
            self.scored[model.name] = scored
            log.info(f"{model.name} has a {rate.upper()} of {scored.rate(rate):.1f} there.")
        return self.scored[model.name]

    def _try(self, model: Model) -> bool:
        stages, corpus, rate = self.stages, self.corpus, self.corpus.rate
        count = min(FIRST_SAMPLE, corpus.validation.utterances)
        if self.scored:
            is_poor = min(scored.rate(rate) for scored in self.scored.values()) > _POOR[rate]
            share = _TRIAL_SHARE_IF_POOR if is_poor else _TRIAL_SHARE
            sample = corpus.validation.first(count)
            seconds = stages.scoring_seconds(model, sample)
            affordable = stages.affordable(sample, seconds, share)
            if affordable < min(_FEWEST, count):
                reason = f"a sample would take it {seconds / 60:.2g} minutes here."
                stages.leave_out(model.name, reason)
                return False
            count = affordable
        try:
            self.score(model, count)
        except InputError as error:  # The corpus has been checked, so the model is at fault.
            stages.leave_out(model.name, str(error).removeprefix("model.name: "))
        return model.name in self.scored

    def _next_round(self, contenders: list[Model]) -> tuple[int, list[Model]]:
        """Choose the next sample, and the leader and the cheapest others that there is time for."""
        stages, (leader, *others) = self.stages, contenders
        done = min(len(self.scored[model.name].rows) for model in contenders)
        most = max(sample_for(stages, self.corpus, model).utterances for model in contenders)
        count = min(_GROWTH * max(done, FIRST_SAMPLE), most)
        if count <= done:
            return count, []
        size = self.corpus.validation.first(count)
        seconds = {model.name: stages.scoring_seconds(model, size) for model in contenders}
        left, rivals = _RACE_SHARE * stages.journal.budget - stages.journal.spent, []
        for model in [leader, *sorted(others, key=lambda model: seconds[model.name])]:
            if (left := left - seconds[model.name]) > 0:
                rivals.append(model)
        return count, rivals
