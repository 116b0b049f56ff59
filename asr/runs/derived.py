"""Make run folders without training: a mean of weights, or a published model."""

import contextlib
import functools
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from numpy import ndarray

from asr.data.corpus import identity
from asr.models.pretrained.entry import fine_tuning_config
from asr.models.registry import model_entry
from asr.runs import checkpoints, lineage, training_text
from asr.runs.folder import RunFolder
from asr.runs.run import Run
from asr.runs.weights import usable_weights, write_encoder, write_weights
from asr.support.errors import InputError
from asr.support.files import write_atomically, writing
from asr.support.log import log
from asr.tasks.building import build_task, parse_config, resolve
from asr.tasks.task import Weights
from asr.text import WORDSEP, Preprocessor
from asr.text.published import PublishedPieces, PublishedTokenizer
from asr.text.scripts import has_words

_LONGEST_SECONDS = 30.0  # Such models are usually trained on utterances of up to about this.
_WITHOUT_SPACES = {"ja", "zh", "th", "lo", "km", "my", "bo"}
_SHARED = "model.encoder.", "model.decoder."  # Runs in which these stay frozen link to them.


def average_run(run: Path, output: Path, last: int | None, overwrite: bool) -> list[Path]:
    """Average a run's checkpoints into `output`, and return those used, the newest first."""
    source = RunFolder(run)
    # The checkpoint from before the first update holds random weights.
    paths = checkpoints.newest_first(source)
    by_update = {checkpoints.epoch_and_updates(path)[1]: path for path in paths}
    kept = [path for updates, path in by_update.items() if updates]
    if len(kept) < (last or 2):
        raise InputError(
            f"{run} keeps {len(kept)} trained checkpoints, and {last or 2} are needed. Check "
            "--checkpoint_path, or train with a higher checkpoint.keep."
        )
    target = RunFolder(output)
    check_output(target, overwrite, [source])
    used = kept[:last]
    write_blend(source, target, weighted_mean(map(_weights_of, used), [1] * len(used)))
    return used


def _weights_of(checkpoint: Path) -> Weights:
    try:
        checkpoints.verify(checkpoint)
    except checkpoints.Damaged as damage:
        raise InputError(f"{checkpoint} is damaged ({damage}). Move it away.") from None
    return usable_weights(checkpoints.load(checkpoint))


def weighted_mean(models: Iterable[Weights], shares: Sequence[float]) -> Weights:
    """Average weights. A tensor that is the same in all, or holds integers, is the first one's."""
    first: Weights = {}
    changes: Weights = {}
    for weights, share in zip(models, shares):
        if share == sum(shares):
            return weights
        first = first or weights
        for name, tensor in weights.items():
            if tensor.is_floating_point() and not tensor.equal(first[name]):
                change = share / sum(shares) * (tensor - first[name])
                changes[name] = changes[name] + change if name in changes else change
    return first | {name: first[name] + change for name, change in changes.items()}


def trained_by(runs: Iterable[Run]) -> ndarray:
    return functools.reduce(identity.union, (run.history.trained for run in runs))


def write_blend(
    source: RunFolder, target: RunFolder, weights: Weights, trained: ndarray | None = None
) -> None:
    """Write a run that is `source` with these weights, which have `trained` on other audio too."""
    with _replacing_run(target, weights):
        copy_files([*source.description(), source.encoder], target)
        if trained is not None:
            for name, content in lineage.trained_file(target, trained).items():
                write_atomically(target.path / name, content)


def copy_files(paths: Iterable[Path], target: RunFolder) -> None:
    """Copy those of a run's files that exist. Weights are linked, as none is changed in place."""
    for path in filter(Path.exists, paths):
        (copy := target.path / path.name).unlink(missing_ok=True)
        if target.holds_weights_in(copy):
            with contextlib.suppress(OSError):
                copy.hardlink_to(path)
        if not copy.exists():
            shutil.copyfile(path, copy)


def convert(
    name: str, output: Path, overrides: Sequence[str], overwrite: bool, language: str | None = None
) -> Preprocessor:
    folder = RunFolder(output)
    if output.resolve() == Path(name).resolve():
        raise InputError(f"{output} holds the model itself. Choose another --output.")
    check_output(folder, overwrite)

    # A config must name a corpus. This one is not there, so a command that reads it asks for one.
    raw = fine_tuning_config(name, str(output / "your-corpus"), language)
    config = resolve(parse_config(raw, overrides, "--override"))
    if not (published := model_entry(config).published_tokens()):
        raise InputError(
            "--override: asr.convert keeps the model's head, so leave model.head alone."
        )
    tokenizer = (
        PublishedTokenizer.for_text(published, config.data, {})
        if isinstance(published, PublishedPieces)
        else Preprocessor.from_config(config.data, (), published=published)
    )
    task, tokens = build_task(config, tokenizer, download=True), tokenizer.tokens
    segmented = WORDSEP in "".join(tokens) and has_words(tokens)
    if isinstance(published, PublishedPieces):  # These may be the pieces of many languages.
        segmented = config.data.text.language_code not in _WITHOUT_SPACES
    text = training_text.TrainingText({}, _LONGEST_SECONDS, None, segmented)
    files = tokenizer.files() | text.files(folder) | lineage.trained_file(folder)

    with _replacing_run(folder, state := task.state_dict()):
        folder.write_description(files | folder.config_file(config.model_dump()))
        write_encoder(folder, {k: v for k, v in state.items() if k.startswith(_SHARED)})
    return tokenizer


def check_output(folder: RunFolder, overwrite: bool, inputs: Iterable[RunFolder] = ()) -> None:
    is_derived = folder.tokenizer.exists() and not folder.metrics.exists()
    if folder.checkpoints.exists() or (folder.holds_a_run() and not is_derived):
        raise InputError(f"{folder} holds a run that was trained. Choose another --output.")
    if folder.path.resolve() in (source.path.resolve() for source in inputs):
        raise InputError(f"{folder} is an input of this command. Choose another --output.")
    if not overwrite and (existing := folder.results() + folder.description()):
        raise InputError(f"{existing[0]} exists. Pass --overwrite to replace it.")


@contextlib.contextmanager
def _replacing_run(folder: RunFolder, weights: Weights) -> Iterator[None]:
    """Set aside any earlier run and its results, let the block write, and then add the weights."""
    with folder.locked(), writing(folder.path):
        if existing := folder.results() + folder.description():
            backup = folder.set_aside(existing, "overwritten")
            log.info(f"What was in {folder} is now in {backup}.")
        yield
        for best in (True, False):
            write_weights(folder, weights, best)
