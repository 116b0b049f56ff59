"""A published CTC model as a run folder."""

from collections.abc import Sequence
from pathlib import Path

from asr.models.pretrained.entry import fine_tuning_config
from asr.models.registry import model_entry
from asr.runs import lineage, training_text
from asr.runs.run_folder import RunFolder
from asr.runs.weights import write_encoder, write_weights
from asr.support.errors import InputError
from asr.support.files import as_json, writing
from asr.system.config import parse_config, resolve
from asr.system.system import System
from asr.text import WORDSEP, Preprocessor
from asr.text.scripts import has_words

_LONGEST_SECONDS = 30.0  # Such models are usually trained on utterances of up to about this.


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
    preprocessor = Preprocessor.from_config(config.data, (), published=tokens)
    system = System(config, preprocessor, download=True)
    segmented = WORDSEP in "".join(tokens) and has_words(tokens)
    text = training_text.TrainingText({}, _LONGEST_SECONDS, None, segmented)
    files = {"config.json": as_json(config.model_dump(), indent=2), **preprocessor.files()}

    with folder.locked(), writing(output):
        folder.clear()
        folder.write_description(files | text.files() | lineage.trained_file())
        state = system.state_dict()
        write_encoder(output, {k: v for k, v in state.items() if k.startswith("model.encoder.")})
        for best in (True, False):
            write_weights(output, state, best)
    return preprocessor
