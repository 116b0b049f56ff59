"""The mean of a run's last checkpoints, as a folder that every command can use."""

import shutil
from pathlib import Path

from torch import Tensor

from asr.runs import checkpoints
from asr.runs.run_folder import RunFolder
from asr.runs.weights import encoder_path, usable_weights, write_weights
from asr.support.errors import InputError
from asr.support.files import writing


def average_run(run: Path, output: Path, last: int | None, overwrite: bool) -> list[Path]:
    """Return the checkpoints that went in, the newest first."""
    source = RunFolder(run)
    # The checkpoint from before the first update holds random weights.
    by_update = {
        checkpoints.place_of(path)[1]: path for path in checkpoints.newest_first(source.checkpoints)
    }
    kept = [path for updates, path in by_update.items() if updates]
    if len(kept) < (last or 2):
        raise InputError(
            f"{run} keeps {len(kept)} trained checkpoints, and {last or 2} are needed. Check "
            "--checkpoint_path, or train with a higher checkpoint.keep."
        )
    target = RunFolder(output)
    target.check_can_be_derived(overwrite)
    mean = _mean(kept[:last])
    with target.locked(), writing(output):
        target.clear()
        for path in [*source.description(), *run.glob(encoder_path(run).name)]:
            shutil.copyfile(path, output / path.name)
        for best in (True, False):
            write_weights(output, mean, best)
    return kept[:last]


def _mean(paths: list[Path]) -> dict[str, Tensor]:
    newest: dict[str, Tensor] = {}
    sums: dict[str, Tensor] = {}
    for path in paths:
        try:
            checkpoints.verify(path)
        except checkpoints.Damaged as damage:
            raise InputError(f"{path} is damaged ({damage}). Move it away.") from None
        weights = usable_weights(checkpoints.load(path))
        newest = newest or weights
        for name, tensor in weights.items():
            if tensor.is_floating_point():
                sums[name] = sums.get(name, 0) + tensor.double()
    return newest | {name: (sums[name] / len(paths)).to(newest[name].dtype) for name in sums}
