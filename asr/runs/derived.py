"""Make run folders without training: the mean of a run's checkpoints, or a published model."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from asr.models.pretrained.entry import fine_tuning_config
from asr.models.registry import model_entry
from asr.runs import checkpoints, lineage, training_text
from asr.runs.folder import RunFolder
from asr.runs.weights import usable_weights, write_encoder, write_weights
from asr.support.errors import InputError
from asr.support.files import writing
from asr.tasks.building import build_task, parse_config, resolve
from asr.text import WORDSEP, Preprocessor
from asr.text.scripts import has_words

_LONGEST_SECONDS = 30.0  # Such models are usually trained on utterances of up to about this.


def average_run(run: Path, output: Path, last: int | None, overwrite: bool) -> list[Path]:
    """Return the checkpoints that went in, the newest first."""
    source = RunFolder(run)
    # The checkpoint from before the first update holds random weights.
    by_update = {checkpoints.place_of(path)[1]: path for path in checkpoints.newest_first(source)}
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
        for path in [*source.description(), *filter(Path.exists, [source.encoder])]:
            shutil.copyfile(path, output / path.name)
        for best in (True, False):
            write_weights(target, mean, best)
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


def convert(name: str, output: Path, overrides: Sequence[str], overwrite: bool) -> Preprocessor:
    folder = RunFolder(output)
    if output.resolve() == Path(name).resolve():
        raise InputError(f"{output} holds the model itself. Choose another --output.")
    folder.check_can_be_derived(overwrite)

    # A config must name a corpus. This one is not there, so a command that reads it asks for one.
    raw = fine_tuning_config(name, str(output / "your-corpus"))
    config = resolve(parse_config(raw, overrides, "--override"))
    if not (tokens := model_entry(config).published_tokens()):
        raise InputError(
            "--override: asr.convert keeps the model's head, so leave model.head alone."
        )
    tokenizer = Preprocessor.from_config(config.data, (), published=tokens)
    task = build_task(config, tokenizer, download=True)
    segmented = WORDSEP in "".join(tokens) and has_words(tokens)
    text = training_text.TrainingText({}, _LONGEST_SECONDS, None, segmented)
    files = tokenizer.files() | text.files(folder) | lineage.trained_file(folder)

    with folder.locked(), writing(output):
        folder.clear()
        folder.write_description(files | folder.config_file(config.model_dump()))
        state = task.state_dict()
        write_encoder(folder, {k: v for k, v in state.items() if k.startswith("model.encoder.")})
        for best in (True, False):
            write_weights(folder, state, best)
    return tokenizer
