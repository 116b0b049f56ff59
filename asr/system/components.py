"""Open the data that a config names, with the front end that its model needs."""

from asr.config import Config
from asr.criteria.registry import criterion_entry
from asr.data.corpus.holdout import History
from asr.data.dataset import Data
from asr.data.features.frontend import Frontend, LogMel
from asr.data.features.live import LiveLogMel
from asr.data.features.waveform import Waveform
from asr.models.registry import model_entry
from asr.text import Preprocessor


def make_frontend(config: Config) -> Frontend:
    if raw_audio := model_entry(config).raw_audio():
        return Waveform(*raw_audio)
    kind = LiveLogMel if model_entry(config).streams() else LogMel
    return kind(config.data.num_features, config.data.sample_rate, config.data.centre_bins)


def open_data(
    config: Config, saved: Preprocessor | None = None, history: History | None = None
) -> Data:
    frontend, grapheme_targets = make_frontend(config), criterion_entry(config).grapheme_targets
    data = Data(
        config.data,
        config.seed,
        saved,
        frontend,
        grapheme_targets,
        history,
        model_entry(config).published_tokens(),
        config.evaluation,
    )
    if config.debug.overfit and data.splits:  # It validates on its training batches.
        data.splits.held_out = []
    if model_entry(config).streams():
        data.utterance_splits("A model that streams")
    return data
