"""Record what a run validates on, and what its weights and their ancestors have trained on.

holdout.json   the speakers or utterances that it holds out, if it chose them itself
trained.npz    the identities of all the audio that its weights may have trained on
"""

import contextlib
import io
import zipfile
from dataclasses import asdict

import numpy as np
from numpy import ndarray

from asr.data.corpus import identity
from asr.data.corpus.holdout import HeldByPosition, Holdout
from asr.data.dataset import Data
from asr.runs import migrate
from asr.runs.folder import RunFolder
from asr.runs.scores import read_records
from asr.support.errors import InputError
from asr.support.files import as_json, check_version, stored_json

HOLDOUT_VERSION = TRAINED_VERSION = 1


def files(folder: RunFolder, data: Data, training: bool) -> dict[str, str | bytes]:
    """Return `holdout.json` and `trained.npz` for a run that is about to train on this data."""
    trained = identity.union(data.history.trained, data.identities("train", training))
    holdout = as_json({"version": HOLDOUT_VERSION, **asdict(data.holdout)})
    return {folder.holdout.name: holdout, **trained_file(folder, trained)}


def trained_file(folder: RunFolder, trained: ndarray = identity.NONE) -> dict[str, bytes]:
    np.savez(buffer := io.BytesIO(), version=TRAINED_VERSION, identities=trained)
    return {folder.trained.name: buffer.getvalue()}


def read_trained(folder: RunFolder) -> ndarray:
    if not (path := folder.trained).exists():
        return identity.NONE
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            check_version(int(stored["version"]), TRAINED_VERSION, path)
            if (trained := stored["identities"]).dtype != identity.DTYPE:
                raise ValueError("it holds no identities")
            return trained
    except (LookupError, TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged ({error!r}). Copy it again.") from None


def read_holdout(folder: RunFolder) -> Holdout | HeldByPosition | None:
    """Return None for a converted model, which holds out what a run that starts from it will."""
    if not folder.holdout.exists():
        if folder.trained.exists() and not len(read_trained(folder)):
            return None
        with contextlib.suppress(InputError, LookupError, TypeError):
            return HeldByPosition(migrate.validated_ids(read_records(folder)))
        return HeldByPosition(frozenset())
    with stored_json(folder.holdout, HOLDOUT_VERSION) as saved:
        fold = saved["fold"] and (saved["fold"][0], saved["fold"][1])
        return Holdout(saved["unit"], tuple(int(value) % 2**64 for value in saved["hashes"]), fold)
