"""`asr.score`."""

import os
from pathlib import Path
from typing import Any

from asr.calls.caller import as_a_guest, cluster_of
from asr.config.load import Overrides, as_overrides
from asr.distributed.launcher import call
from asr.evaluation.job import EvaluationJob
from asr.support.files import read_json


def score(
    checkpoint_path: str | os.PathLike[str],
    split: str | None = None,
    overrides: Overrides = (),
    world_size: int | None = None,
    *,
    data: str | os.PathLike[str] | None = None,
    beam: bool | None = None,
    load_last: bool = False,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    trust_code: bool = False,
    disable_cuda: bool = False,
    timeout: float = 600,
) -> dict[str, Any]:
    """Evaluate as `asr.evaluate` does with the flags of these names, and return its summary."""
    with as_a_guest():
        job = EvaluationJob.of_run(
            Path(checkpoint_path),
            None,
            as_overrides(overrides),
            trust_code,
            data=None if data is None else os.fspath(data),
            split=split,
            beam=beam,
            best=not load_last,
            output=Path(output) if output else None,
            overwrite=overwrite,
        )
        call(job, cluster_of(world_size, disable_cuda, timeout))
    return dict(read_json(job.output / "summary.json"))
