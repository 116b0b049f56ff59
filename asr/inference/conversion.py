"""A published CTC model as a run folder."""

from collections.abc import Sequence
from pathlib import Path

from asr.models.pretrained.entry import fine_tuning_config
from asr.models.registry import model_entry
from asr.runs import training_text
from asr.runs.run_folder import RunFolder
from asr.runs.weights import encoder_path, weights_path, write_encoder, write_weights
from asr.support.errors import InputError
from asr.support.files import as_json, refuse_to_replace, writing
from asr.system.config import parse_config, resolve
from asr.system.system import System
from asr.text import WORDSEP, Preprocessor
from asr.text.scripts import has_words

_LONGEST_SECONDS = 30.0  # Such models are usually trained on utterances of up to about this.


def convert(name: str, output: Path, overrides: Sequence[str], overwrite: bool) -> Preprocessor:
    folder = RunFolder(output)
    if folder.checkpoints.exists() or output.resolve() == Path(name).resolve():
        raise InputError(
            f"{output} holds a run in training, or the model. Choose another --output."
        )
    weights = [weights_path(output, best=best) for best in (True, False)]
    refuse_to_replace([*weights, encoder_path(output), folder.config], overwrite)

    # A config must name a corpus. This one is not there, so a command that reads it asks for one.
    raw = fine_tuning_config(name, str(output / "your-corpus"))
    config = resolve(parse_config(raw, overrides, "--override"))
    if not (tokens := model_entry(config).published_tokens()):
        raise InputError(
            "--override: asr.convert keeps the model's head, so leave model.head alone."
        )
    preprocessor = Preprocessor.from_config(config.data, (), published=tokens)
    system = System(config, preprocessor, download=True)
    segmented = WORDSEP in tokens and has_words(tokens)
    text = training_text.TrainingText({}, _LONGEST_SECONDS, None, segmented)
    files = {"config.json": as_json(config.model_dump(), indent=2), **preprocessor.files()}

    with folder.locked(), writing(output):
        for path in weights:  # Or a kill could leave an earlier head on this encoder.
            path.unlink(missing_ok=True)
        folder.write_description(files | text.files(), [])
        state = system.state_dict()
        write_encoder(output, {k: v for k, v in state.items() if k.startswith("model.encoder.")})
        for best in (True, False):
            write_weights(output, state, best)
    return preprocessor
