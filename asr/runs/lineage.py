"""What a run validates on, and what its weights and their ancestors have trained on.

holdout.json   the speakers or utterances that it holds out, if it chose them itself
trained.npz    the identities of all the audio that its weights may have trained on
"""

import contextlib
import io
import zipfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
from numpy import ndarray

from asr.data.corpus import identity
from asr.data.corpus.holdout import History, Holdout, Traces
from asr.data.dataset import Data
from asr.reporting.records import read_records
from asr.runs import training_text
from asr.runs.layout import config_path
from asr.runs.trust import open_config
from asr.support.errors import InputError
from asr.support.files import as_json, check_version, read_json, stored_json
from asr.support.log import log, silenced

HOLDOUT_VERSION = TRAINED_VERSION = 1


def files(data: Data, training: bool) -> dict[str, str | bytes]:
    """Both files, for a run that is about to train on this data."""
    holdout = data.splits.holdout if data.splits else Holdout()
    before = data.splits.history.trained if data.splits else identity.NONE
    trained = identity.union(before, data.identities("train", training))
    content = as_json({"version": HOLDOUT_VERSION, **asdict(holdout)})
    return {"holdout.json": content, **trained_file(trained)}


def trained_file(trained: ndarray = identity.NONE) -> dict[str, bytes]:
    np.savez(buffer := io.BytesIO(), version=TRAINED_VERSION, identities=trained)
    return {"trained.npz": buffer.getvalue()}


def load(run: Path) -> History:
    holdout = _holdout(run)
    with contextlib.suppress(InputError):  # A run need not have its corpus.
        if _lacks_its_record(run):
            return History(holdout, _training_split(run))
    return History(holdout, _trained(run))


def inherited_from(source: Path) -> History:
    """The history of a new run that starts from this run folder, or from a file in one."""
    run = source.parent if source.is_file() else source
    if not _lacks_its_record(run):
        return History(None, _trained(run))
    try:
        return History(None, _training_split(run))
    except InputError as error:
        log.warning(
            f"{run} does not list what it has trained on, and its corpus cannot be read. Take care "
            f"that this run validates on other speech. {error}"
        )
        return History()


def _lacks_its_record(run: Path) -> bool:
    """Whether the run was trained before there was a trained.npz."""
    if (run / "trained.npz").exists() or not config_path(run).exists():
        return False
    return (run / "metrics.jsonl").exists() or bool(training_text.load(run).counts)


def _training_split(run: Path) -> ndarray:
    """What such a run trained on: its whole training split, whatever a split column says."""
    with silenced():
        config = open_config(run, overrides=['data.columns.split=""'], reads_data=True)
        if not Path(config.data.data_path).exists():  # Or a module might make it anew.
            raise InputError(f"{config.data.data_path} does not exist.")
        data = Data(config.data, config.seed, history=History(_holdout(run)))
        return data.utterance_splits("Listing it").selected("train").identities


def _trained(run: Path) -> ndarray:
    if not (path := run / "trained.npz").exists():
        return identity.NONE
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            check_version(int(stored["version"]), TRAINED_VERSION, path)
            if (trained := stored["identities"]).dtype != identity.DTYPE:
                raise ValueError("it holds no identities")
            return trained
    except (LookupError, TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged ({error!r}). Copy it again.") from None


def _holdout(run: Path) -> Holdout | Traces:
    path = run / "holdout.json"
    if not path.exists():
        return _traces(run)
    with stored_json(path, HOLDOUT_VERSION) as saved:
        fold = saved["fold"] and (saved["fold"][0], saved["fold"][1])
        return Holdout(saved["unit"], tuple(int(value) % 2**64 for value in saved["hashes"]), fold)


def _traces(run: Path) -> Traces:
    """The records and `worst.json` name some of the utterances of the last validation."""
    ids: set[str] = set()
    count = 0
    with contextlib.suppress(InputError, LookupError, TypeError):
        last = [record for record in read_records(run) if record.get("validation")][-1]
        worst = read_json(run / "worst.json")
        if worst["split"] == "validation":
            ids = {row["id"] for row in last["samples"] + worst["worst"]}
            count = last["validation"]["utterances"]
    return Traces(frozenset(ids), count)
