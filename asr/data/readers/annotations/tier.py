"""What every kind of annotation file is read as, and the choice among its tiers."""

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
_NO_ONE = {
    *("default", "text", "tx", "transcript", "transcription", "ortho", "orthography", "speech"),
    *("word", "words", "phrase", "phrases", "sentence", "sentences", "utterance", "utterances"),
    "ref",
}
# The words in the names of tiers that hold something else than what is said.
_NOT_SPEECH = {
    *("ref", "reference", "id", "segnum", "note", "notes", "nt", "comment", "comments"),
    *("translation", "translations", "ft", "gloss", "glosses", "gls", "ge", "pos", "morph", "mb"),
    *("phone", "phones", "phoneme", "phonemes", "syllable", "syllables", "tone", "tones"),
    *("gesture", "gestures", "gaze", "noise", "noises", "event", "events", "silences", "vad"),
}
# What a tier that only marks where someone speaks has for a text.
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
_MOST_LABELS = 0.5  # The share of ids and placeholders in a tier of speech.


class Annotation(NamedTuple):
    start: float  # Seconds.
    end: float
    text: str
    speaker: str
    origin: str


class Tier(NamedTuple):
    name: str
    path: Path
    annotations: list[Annotation]  # Those with a text.
    is_dependent: bool = False  # Whether it comments on another, as a translation does.
    notes: Sequence[str] = ()  # What the log should say of how it was read.


def speaker_named(tier: str) -> str:
    """`tx@Ann` and `Ann - words` are Ann's, and a name such as `transcript` is no one's."""
    name = tier.rpartition("@")[2].removesuffix(" - words").removesuffix(" - phones")
    return "" if name.lower() in _NO_ONE else name


def choose_tiers(tiers: Sequence[Tier], patterns: Sequence[str]) -> list[Tier]:
    """Those that the patterns name; without any, those that depend on no other."""
    names = shortlist((repr(tier.name) for tier in tiers), 20)
    if patterns:
        chosen = [tier for tier in tiers if any(_matches(tier.name, one) for one in patterns)]
        if tiers and not chosen:
            wanted = " or ".join(map(repr, patterns))
            raise InputError(f"{tiers[0].path} has no tier {wanted}, only {names}. {_FIX}")
        return chosen
    written = [tier for tier in tiers if tier.annotations]
    chosen = [tier for tier in written if not tier.is_dependent] or written
    for first, second in itertools.combinations(chosen, 2):
        if _cover_the_same(first, second):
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
    """An id such as `story.012` or `utterance 3`, a placeholder, or the speaker's name."""
    if text.lower() in _PLACEHOLDERS or text in (tier.name, tier.annotations[0].speaker):
        return True
    return bool(re.fullmatch(r"\S*\d\S*|\S+ \d+", text)) and not any(map(is_spaceless, text))


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _seconds(*tiers: Tier) -> float:
    """The time that any of their annotations covers."""
    total, reached = 0.0, 0.0
    for start, end in sorted(own[:2] for tier in tiers for own in tier.annotations):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def _cover_the_same(first: Tier, second: Tier) -> bool:
    """Most of the time of both, or the very times of one, as an unfinished translation does."""
    seconds = [_seconds(first), _seconds(second)]
    times = [{own[:2] for own in tier.annotations} for tier in (first, second)]
    if len(times[0] & times[1]) > _MOST_SHARED * min(map(len, times)):
        return True
    return sum(seconds) - _seconds(first, second) > _MOST_SHARED * max(seconds)
