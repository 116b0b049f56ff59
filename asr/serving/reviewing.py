"""Give the page a review's utterances and their audio, and take its decisions."""

import collections
import contextlib
from typing import Any

import pydantic
from fastapi import APIRouter, Response

from asr.curation.review import Item, Review
from asr.data.audio.clips import encode_flac
from asr.data.corpus.corrections import Decision
from asr.inference.recognizer import Recognizer
from asr.reporting import EvaluationFolder
from asr.runs.run import Run
from asr.runs.scores import RunScores
from asr.serving.responses import Refusal, json_response
from asr.support.errors import InputError
from asr.support.files import read_json
from asr.text.normalise import WORDSEP, normalise
from asr.text.normalised import headline_of, is_headline

_NEIGHBOURS = 3  # The page lists this many utterances on each side of the present one.
_LONGEST_TEXT = 100_000


class _Decided(pydantic.BaseModel):
    identity: str
    decision: Decision
    text: str = pydantic.Field("", max_length=_LONGEST_TEXT)


def review_routes(review: Review, run: Run, validation: dict[str, Any] | None) -> APIRouter:
    router = APIRouter(prefix="/review")

    def item_at(number: int) -> Item:
        if not 0 <= number < len(review):
            raise Refusal(404, f"The review has the utterances 0 to {len(review) - 1}.")
        return review.item(number)

    def describe(number: int) -> dict[str, Any]:
        item, correction = item_at(number), review.decision(number)
        row = {key: value for key, value in item._asdict().items() if key != "audio"}
        row |= {"number": number, "decision": correction and correction.decision, "unknown": []}
        if correction and correction.decision == "edit":
            unknown = run.tokenizer.unknown(normalise(correction.text, run.tokenizer.text_config))
            row |= {"edited": correction.text, "unknown": sorted(set(unknown) - {WORDSEP})}
        return row

    def state(number: int | None) -> Response:
        """Describe the review at an utterance, by default at the first that is not decided."""
        decisions = review.decisions()
        undecided = decisions.index(None) if None in decisions else None
        item_at(number := (undecided or 0) if number is None else number)
        shown = range(max(number - _NEIGHBOURS, 0), min(number + _NEIGHBOURS + 1, len(review)))
        return json_response(
            {
                "file": str(review.path),
                "corrections": str(review.file.path),
                "kind": review.kind,
                "validation": validation,
                "total": len(review),
                "counts": collections.Counter(filter(None, decisions)),
                "first_undecided": undecided,
                "number": number,
                "items": list(map(describe, shown)),
            }
        )

    router.add_api_route("", lambda: state(None))

    @router.get("/{number}")
    def at(number: int) -> Response:
        return state(number)

    @router.get("/{number}/audio")
    def audio(number: int) -> Response:
        return Response(encode_flac(item_at(number).audio), media_type="audio/flac")

    @router.put("/{number}")
    def decide(number: int, decided: _Decided) -> Response:
        if decided.identity != item_at(number).identity:
            raise Refusal(409, "The server now reviews other utterances. Reload the page.")
        review.decide(number, decided.decision, decided.text)
        return state(number)

    return router


def validation_of(run: Run, recognizer: Recognizer) -> dict[str, Any] | None:
    """Return the error rates of the served weights on validation, if they have been measured.

    An evaluation comes before training's own record, since it has the run's tuned search.
    """
    if run.config.data.train_on_validation:
        return None
    weights, scores = recognizer.weights_hash(), None
    folder = EvaluationFolder(run.folder.evaluation(run.config.evaluation.validation_sets[0]))
    with contextlib.suppress(InputError):
        summary = read_json(folder.summary)
        scores = summary if summary.get("weights") == weights else None
    if not scores and (record := RunScores(run.folder).validation(weights)):
        scores = record["validation"]
    if not scores or scores.get("wer") is None:
        return None
    rates = {key: headline_of(scores).get(key) for key in ("wer", "cer", "words")}
    return rates | {"is_normalised": is_headline(scores)}
