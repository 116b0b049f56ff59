"""The data that a search was tuned on, or that confidences were calibrated on."""

from typing import Any

from asr.data.corpus import identity
from asr.data.dataset import Data

FittedData = dict[str, Any]


def describe(data: Data, split: str) -> FittedData:
    identities = list(map(identity.as_text, data.identities(split)))
    return {"fingerprint": data.examples(split).fingerprint, "identities": identities}


def checked(stored: Any) -> FittedData | None:
    """Raise ValueError, TypeError or KeyError if it is damaged. Older files do not have it."""
    if stored is None:
        return None
    identity.from_texts(stored["identities"])
    return {key: stored[key] for key in ("fingerprint", "identities")}


def overlaps(fitted: FittedData, data: Data, split: str) -> bool:
    """Whether any audio of this split is in the fitted data."""
    if not fitted["identities"]:  # A dataset module's own features have no identities.
        return bool(fitted["fingerprint"] == data.examples(split).fingerprint)
    others = identity.from_texts(fitted["identities"])
    return bool(identity.share_audio(data.identities(split), others).any())
