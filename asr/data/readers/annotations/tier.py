"""Define the tiers that every annotation format is read into, and choose which tiers to use."""

import fnmatch
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from asr.support.errors import InputError, shortlist
from asr.text.scripts import is_spaceless

# Tiers that share more of their time describe the same speech, where two speakers would take turns.
_MOST_SHARED = 0.5
_FIX = "Name those with the transcript in data.tiers."
_NOT_SPEAKERS = {
    *("default", "text", "tx", "transcript", "transcription", "ortho", "orthography", "speech"),
    *("word", "words", "phrase", "phrases", "sentence", "sentences", "utterance", "utterances"),
    "ref",
}
# These words in a tier's name show that it holds something other than the transcript.
_NOT_SPEECH = {
    *("ref", "reference", "id", "segnum", "note", "notes", "nt", "comment", "comments"),
    *("translation", "translations", "ft", "gloss", "glosses", "gls", "ge", "pos", "morph", "mb"),
    *("phone", "phones", "phoneme", "phonemes", "syllable", "syllables", "tone", "tones"),
    *("gesture", "gestures", "gaze", "noise", "noises", "event", "events", "silences", "vad"),
}
# A tier that only marks where someone speaks has these texts.
_PLACEHOLDERS = {
    "x",
    "xx",
    "xxx",
    "speech",
    "sounding",
    "silent",
    "silence",
    "sil",
    "sp",
    "segment",
}
_MOST_LABELS = 0.5  # At most this share of a speech tier's texts are ids and placeholders.


class Annotation(NamedTuple):
    start: float  # Seconds.
    end: float
    text: str
    speaker: str
    origin: str


class Tier(NamedTuple):
    name: str
    path: Path
    annotations: list[Annotation]  # Annotations without a text are left out.
    is_dependent: bool = False  # True if it comments on another tier, as a translation does.
    notes: Sequence[str] = ()  # These log messages say how the tier was read.


def speaker_from_tier_name(tier: str) -> str:
    """Return "Ann" for `tx@Ann` or `Ann - words`, and "" for a name such as `transcript`."""
    name = tier.rpartition("@")[2].removesuffix(" - words").removesuffix(" - phones")
    return "" if name.lower() in _NOT_SPEAKERS else name


def choose_tiers(tiers: Sequence[Tier], patterns: Sequence[str]) -> list[Tier]:
    """Return the tiers that match `patterns`, or without patterns the independent tiers."""
    names = shortlist((repr(tier.name) for tier in tiers), 20)
    if patterns:
        chosen = [tier for tier in tiers if _matches(tier.name, patterns)]
        if tiers and not chosen:
            requested = " or ".join(map(repr, patterns))
            raise InputError(f"{tiers[0].path} has no tier {requested}, only {names}. {_FIX}")
        return chosen
    written = [tier for tier in tiers if tier.annotations]
    chosen = [tier for tier in written if not tier.is_dependent] or written
    for first, second in itertools.combinations(chosen, 2):
        if _cover_same_speech(first, second):
            raise InputError(
                f"{first.path}: the tiers {first.name!r} and {second.name!r} cover the same "
                f"speech, so one may be a translation or phones. Its tiers are {names}. {_FIX}"
            )
    for tier in chosen:
        if tier.path.suffix.lower() not in (".srt", ".vtt") and (doubt := _why_no_speech(tier)):
            raise InputError(
                f"{tier.path}: the tier {tier.name!r} may not be what is said, since {doubt}. Its "
                f"tiers are {names}. {_FIX}"
            )
    return chosen


def _why_no_speech(tier: Tier) -> str | None:
    texts = [annotation.text for annotation in tier.annotations]
    labels = [text for text in texts if _is_label(text, tier)]
    if len(labels) > _MOST_LABELS * len(texts):
        return f"it holds ids or marks such as {labels[0]!r}"
    kind = tier.name.partition("@")[0].rpartition(" - ")[2]
    if words := _NOT_SPEECH.intersection(re.findall("[a-z]+", kind.lower())):
        return f"its name has {min(words)!r}"
    return None


def _is_label(text: str, tier: Tier) -> bool:
    """Return True for an id (`story.012`, `utterance 3`), a placeholder or the speaker's name."""
    if text.lower() in _PLACEHOLDERS or text in (tier.name, tier.annotations[0].speaker):
        return True
    return bool(re.fullmatch(r"\S*\d\S*|\S+ \d+", text)) and not any(map(is_spaceless, text))


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _covered_seconds(*tiers: Tier) -> float:
    """Return the time that the annotations of these tiers cover, counting overlaps once."""
    total, reached = 0.0, 0.0
    for start, end in sorted(annotation[:2] for tier in tiers for annotation in tier.annotations):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def _cover_same_speech(first: Tier, second: Tier) -> bool:
    """Return True if the tiers mostly overlap, or share exact times like a partial translation."""
    seconds = [_covered_seconds(first), _covered_seconds(second)]
    times = [{annotation[:2] for annotation in tier.annotations} for tier in (first, second)]
    if len(times[0] & times[1]) > _MOST_SHARED * min(map(len, times)):
        return True
    return sum(seconds) - _covered_seconds(first, second) > _MOST_SHARED * max(seconds)
