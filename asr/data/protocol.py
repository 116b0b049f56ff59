"""Adapt gtn_applications' `Preprocessor` and `Dataset` protocol to ours, and ours to it."""

import functools
import random
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asr import text
from asr.config import DataConfig, TextConfig
from asr.config.data import FirstTextRules
from asr.data import audio
from asr.data.batching.examples import Example, Examples
from asr.data.corpus import identity
from asr.data.corpus.holdout import Holdout
from asr.data.corpus.indexing import Reader
from asr.data.corpus.splits import Splits, random_subset
from asr.data.dataset import Data
from asr.data.features.augment import apply_masks, draw_masks, utterance_rng
from asr.data.features.frontend import LogMel, Stage
from asr.data.hashing import digest
from asr.data.readers.modules import load_module, reads_utterances
from asr.data.utterance import Utterance
from asr.support.errors import InputError
from asr.support.log import log
from asr.text.normalise import as_words
from asr.text.tokens import TokenTable

_SECONDS_PER_FRAME = 0.01


def open_dataset(config: DataConfig, seed: int, **settings: Any) -> Data:
    """Open any dataset module. The settings are those of `Data`."""
    kind = Data if reads_utterances(load_module(config.dataset)) else ModuleData
    return kind(config, seed, **settings)


class ModuleData(Data):
    """The data of a module with its own `Preprocessor` and `Dataset`, which hide the utterances."""

    is_thread_safe, rewrites_tokens, holdout = False, True, Holdout()

    def __init__(self, config: DataConfig, seed: int, **settings: Any) -> None:
        super().__init__(config, seed, **settings)
        names = ["mix", "weight", "cache_features", "subword_sampling", "text"]
        names += ["min_duration", "max_duration", "augment", "num_pieces", "folds"]
        names += ["train_on_validation", "centre_bins", "append_wordsep", "exclude", "corrections"]
        # A stored run may set text.tags without the user having asked for it.
        values = dict(config) | {"text": TextConfig(**config.text.model_dump(exclude={"tags"}))}
        if unused := [key for key in names if values[key] != DataConfig.model_fields[key].default]:
            log.warning(
                f"{config.dataset} has a Dataset of its own, so these settings have no effect: "
                f"{', '.join(f'data.{name}' for name in unused)}."
            )

    @property
    def decode(self) -> Callable[[list[int]], str]:
        preprocessor = self.module_preprocessor
        return lambda tokens: as_words(preprocessor.tokens_to_text(tokens), preprocessor.wordsep)

    def utterance_splits(self, purpose: str) -> Splits:
        raise InputError(
            f"{purpose} reads audio and text, and {self.config.dataset} offers only a Dataset of "
            "features. Give the module a read_split (docs/data.md)."
        )

    def utterances(self, split: str, training: bool = False) -> list[Utterance]:
        return []

    def seconds(self, split: str, training: bool = False) -> np.ndarray:
        return np.empty(0)

    def identities(self, split: str, training: bool = False) -> np.ndarray:
        return identity.NONE

    def count_audio(self, splits: Iterable[str]) -> dict[str, tuple[int, int]]:
        return {}

    def check_validation_splits(self, splits: Iterable[str]) -> None:
        pass

    def rejected(self, split: str) -> int:
        return 0

    def texts(self, split: str = "train", training: bool = True) -> Iterator[str]:
        examples = self.examples(split)
        return (examples.load(position, 0).reference for position in range(len(examples)))

    def tags(self) -> list[str]:
        return []

    def _new_tokenizer(self) -> text.Preprocessor:
        """Copy the tokens of the module's preprocessor, for the run to keep."""
        if self._published:
            self.utterance_splits("A published head")
        preprocessor = self.module_preprocessor
        return text.Preprocessor(
            TokenTable(list(preprocessor.tokens)),
            sorted(preprocessor.graphemes_to_index, key=preprocessor.graphemes_to_index.get),
            getattr(preprocessor, "lexicon", None),
            prepend_wordsep=self.config.prepend_wordsep,
            grapheme_targets=self.grapheme_targets,
        )

    def _open(self, split: str, training: bool) -> "ModuleExamples":
        return ModuleExamples(self, split, training)

    @functools.cached_property
    def module_preprocessor(self) -> Any:
        config = self.config
        seed_global_generators(self.seed)
        try:
            preprocessor = self.module.Preprocessor(
                config.data_path,
                num_features=config.num_features,
                tokens_path=config.tokens,
                lexicon_path=config.lexicon,
                use_words=config.use_words,
                prepend_wordsep=config.prepend_wordsep,
            )
        except OSError as error:
            raise InputError(f"{config.dataset} cannot read its data: {error}.") from None
        indexes_graphemes = not (config.lexicon or self.grapheme_targets)
        targets = range(len(preprocessor.graphemes_to_index)) if indexes_graphemes else []
        if config.tokens and any(
            i >= preprocessor.num_tokens
            or preprocessor.to_text([i]) != preprocessor.tokens_to_text([i])
            for i in targets
        ):
            raise InputError(
                f"Without a lexicon, the targets of {config.dataset} index its graphemes, and "
                f"{config.tokens} lists others. Add data.lexicon, or remove data.tokens."
            )
        if self._saved and list(preprocessor.tokens) != self._saved.tokens:
            raise InputError(
                f"{config.dataset} now gives other tokens than the run was trained with. "
                "Set data.tokens to the run's tokens.txt."
            )
        return preprocessor


class ModuleExamples(Examples):
    """Examples from a module's own `Dataset`, which computes and augments its features itself."""

    def __init__(self, data: ModuleData, split: str, augment: bool) -> None:
        config, seed, preprocessor = data.config, data.seed, data.module_preprocessor
        self.preprocessor, self.config, self.split, self.seed = preprocessor, config, split, seed
        # To a pretrained model, a module gives samples as one feature, or the encoder's states.
        is_input = config.num_features == data.frontend.num_features
        self.stage = Stage.FEATURES if is_input else Stage.STATES
        seed_global_generators(seed)  # A constructor that shuffles must do so alike on all ranks.
        self._items: list[tuple[Any, int]] = []
        seconds = []
        make_dataset = functools.partial(data.module.Dataset, config.data_path, preprocessor)
        for name in config.splits.get(split) or [split]:
            dataset = make_dataset(split=name, augment=augment)
            sizes = [size for size, _ in dataset.sample_sizes()]
            if len(sizes) != len(dataset) or not sizes:
                raise InputError(
                    f"The {name} split of {config.dataset} has {len(dataset)} items and "
                    f"{len(sizes)} sample sizes. It needs one for each, and at least one."
                )
            self._items += [(dataset, index) for index in range(len(dataset))]
            # A size is (width, height) of features or of an image, or (duration, 1).
            seconds += [
                width * _SECONDS_PER_FRAME if height > 1 and isinstance(width, int) else width
                for width, height in sizes
            ]
        self._chosen = random_subset(np.array(seconds, float), config, split, seed).nonzero()[0]
        self._seconds = np.array(seconds, float)[self._chosen]
        self.fingerprint = digest(self._seconds.round(2).tolist())

    def __len__(self) -> int:
        return len(self._chosen)

    def seconds(self, epoch: int) -> np.ndarray:
        return self._seconds

    def why_absent(self, position: int) -> str | None:
        example = self.load(position, 0)
        return example.error if example.is_absent else None

    def audio_state(self, position: int) -> object:
        return float(self._seconds[position])

    def load(self, position: int, epoch: int, content: bytes | None = None) -> Example:
        number = int(self._chosen[position])
        example = Example(position, f"{self.split}-{number}")
        seed_global_generators(utterance_rng(self.seed, epoch, example.id).getrandbits(32))
        dataset, index = self._items[number]
        try:
            features, example.target = dataset[index]
        except (InputError, OSError) as error:
            example.error = f"{example.id}: {error}"
            example.is_absent = isinstance(error, OSError) or getattr(error, "is_absent", False)
            return example
        reference = self.preprocessor.to_text(example.target.tolist())
        example.reference = as_words(reference, self.preprocessor.wordsep)
        if features.shape[:-1] != (1, self.config.num_features) or not features.shape[-1]:
            example.error = (
                f"{example.id}: {self.config.dataset} gives features of shape "
                f"{list(features.shape)}. They must be [1, {self.config.num_features}, frames]."
            )
        else:
            example.inputs, example.num_frames = features[0].T.float().numpy(), features.shape[-1]
            example.seconds = example.num_frames * _SECONDS_PER_FRAME
        return example


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def protocol_classes(read_split: Reader, makes_data: bool = False) -> tuple[Any, Any]:
    """Build a `Preprocessor` and a `Dataset` around a reader, for other code to use or extend."""
    path = read_split.__code__.co_filename
    module: Any = SimpleNamespace(read_split=read_split, __file__=path, MAKES_DATA=makes_data)

    def config_for(data_path: str, num_features: int, **settings: Any) -> DataConfig:
        settings |= {"dataset": path, "num_features": num_features, "text": FirstTextRules()}
        return DataConfig(data_path=str(data_path), **settings)

    class Preprocessor(text.Preprocessor):
        def __init__(
            self,
            data_path: str,
            num_features: int,
            tokens_path: str | None = None,
            lexicon_path: str | None = None,
            use_words: bool = False,
            prepend_wordsep: bool = False,
        ) -> None:
            self.num_features = num_features
            self.config = config_for(
                data_path,
                num_features,
                tokens=tokens_path and str(tokens_path),
                lexicon=lexicon_path and str(lexicon_path),
                prepend_wordsep=prepend_wordsep,
            )
            characters = Splits(self.config, module, 0).whole("train").characters
            built = text.Preprocessor.from_config(self.config, characters, lexicon_path is None)
            vars(self).update(vars(built))

    class Dataset(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
        reader = read_split  # Tells the trainer that it may read the utterances directly.

        def __init__(
            self, data_path: str, preprocessor: Any, split: str, augment: bool = False
        ) -> None:
            self.config = config_for(data_path, preprocessor.num_features)
            self.corpus = Splits(self.config, module, 0).usable(split)
            self.preprocessor, self.augment = preprocessor, augment
            self.frontend = LogMel(self.config.num_features, self.config.sample_rate)

        def __len__(self) -> int:
            return len(self.corpus)

        def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
            utterance = self.corpus[range(len(self))[index]]
            samples = audio.load(utterance.audio, self.config.sample_rate)
            features = self.frontend.utterance_features(samples)[None]
            if self.augment:
                rng = random.Random(random.random())
                masks = draw_masks(self.config.augment, features.shape[1], features.shape[2], rng)
                features = apply_masks(features, torch.tensor([masks]))
            return features, self.preprocessor.to_index(utterance.text)

        def sample_sizes(self) -> list[tuple[tuple[float, int], int]]:
            return [
                ((utterance.seconds or 0.0, 1), len(utterance.text)) for utterance in self.corpus
            ]

    # Pickle finds the classes under the names that they have in the reader's module.
    for cls in (Preprocessor, Dataset):
        cls.__module__, cls.__qualname__ = read_split.__module__, cls.__name__
    return Preprocessor, Dataset
