"""Choose the model to train, and set aside the time that all else will need."""

from collections.abc import Sequence

from asr.adaptation import recipes
from asr.adaptation.baselines import sample_for, validation_size
from asr.adaptation.corpus import Corpus
from asr.adaptation.finishing import passes_to_tune
from asr.adaptation.keeping import Keeping
from asr.adaptation.models import Model
from asr.adaptation.recipes import Plan
from asr.adaptation.stages import Stages

_FEWEST_FRAMES = 25  # A second. A slower encoder has too few for a head of letters.


def most_promising(
    stages: Stages,
    corpus: Corpus,
    kept: Corpus | None,
    knowing: Sequence[Model],
    others: Sequence[Model],
) -> Plan | None:
    """Plan for the best model that knows the language and that there is time to train.

    If none knows it, an encoder among the `others` gets a new head. With speech to keep, which a
    new head would lose, one of them is fine-tuned instead.
    """
    encoders = [model for model in others if model.frames_a_second >= _FEWEST_FRAMES]
    tunable = knowing or [model for model in others if model.has_head]
    if encoders and not knowing and not (kept and tunable):
        model = min(encoders, key=lambda model: (model.has_head, model.encoder_weights))
        encoding = model.encoder_flops(1) / stages.scoring_speed(model)
        size = validation_size(stages, corpus, encoding * corpus.validation.seconds)
        reserve = _reserve(stages, model, encoding * size.seconds, 1 + passes_to_tune("ctc"))
        return recipes.new_head(stages, model, corpus, size, reserve)
    for model in tunable:
        size, replayed, before = sample_for(stages, corpus, model), 0.0, 0.0
        scoring, criterion = (
            stages.scoring_seconds(model, size),
            model.architecture.criterion_type(),
        )
        # Two blends are scored, and then the run itself, with a search where that is cheap.
        last = passes_to_tune(criterion) if criterion == "ctc" and not kept else 1
        reserve = _reserve(stages, model, scoring, 2 + last)
        if kept:
            guard = Keeping(stages, kept, model, corpus)
            replayed, before = guard.weight * guard.replayed.seconds, 2 * guard.pass_seconds
            reserve += 2 * guard.pass_seconds
        # It is also scored as a baseline, before its first update, and in training.
        seconds = stages.journal.left - reserve - before - 3 * scoring
        if plan := recipes.fine_tuning(stages, model, corpus, size, replayed, seconds, reserve):
            return plan
    return None


def _reserve(stages: Stages, model: Model, scoring: float, passes: float) -> float:
    return passes * (scoring + stages.loading_seconds(model))
