"""The mean of a run's last checkpoints, as a folder that every command can use."""

import shutil
from pathlib import Path

from torch import Tensor

from asr.runs import checkpoints
from asr.runs.run_folder import RunFolder
from asr.runs.weights import encoder_path, usable_weights, weights_path, write_weights
from asr.support.errors import InputError
from asr.support.files import refuse_to_replace, writing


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
    if RunFolder(output).checkpoints.exists():
        raise InputError(f"{output} holds a run in training. Choose another --output.")
    files = [*source.description(), *run.glob(encoder_path(run).name)]
    copies = [output / path.name for path in files]
    refuse_to_replace([weights_path(output), weights_path(output, best=True), *copies], overwrite)
    mean = _mean(kept[:last])
    with writing(output):
        output.mkdir(parents=True, exist_ok=True)
        encoder_path(output).unlink(missing_ok=True)
        for path in files:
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
