"""All the data of a job: its dataset module, preprocessor, front end and splits."""

import collections
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from numpy import ndarray

from asr.config import DataConfig, EvaluationConfig
from asr.data.batching.examples import CorpusExamples, Examples
from asr.data.batching.shapes import LONGEST_WINDOW_SECONDS
from asr.data.cache import cache_root
from asr.data.corpus import identity
from asr.data.corpus.corpus import Corpus
from asr.data.corpus.holdout import History
from asr.data.corpus.splits import Splits, label
from asr.data.features.cache import open_feature_cache
from asr.data.features.frontend import Frontend, LogMel, Stage
from asr.data.protocol import ModuleExamples, seed_global_generators
from asr.data.readers.modules import load_module, reads_utterances
from asr.support.errors import InputError, shortlist
from asr.support.log import log
from asr.text import Preprocessor
from asr.text.normalise import WORDSEP, as_words
from asr.text.pieces import train_pieces
from asr.text.preprocessor import are_phones
from asr.text.scripts import has_words
from asr.text.tags import TAG
from asr.text.tokens import TokenTable

_SAMPLE = 1000  # Training texts, by which a lexicon or a sentencepiece model is judged.


class Data:
    """`saved` is a run's own preprocessor; without it, one is made from the training text.

    The front end is log-mel unless one is given. With `grapheme_targets`, as the transducer needs,
    targets index the graphemes rather than the tokens. `published` are those of a head to keep.
    """

    def __init__(
        self,
        config: DataConfig,
        seed: int,
        saved: Preprocessor | None = None,
        frontend: Frontend | None = None,
        grapheme_targets: bool = False,
        history: History | None = None,
        published: list[str] | None = None,
        evaluation: EvaluationConfig | None = None,
    ) -> None:
        self.config, self.seed, self.grapheme_targets = config, seed, grapheme_targets
        self.frontend = frontend or LogMel(
            config.num_features, config.sample_rate, config.centre_bins
        )
        self.module = load_module(config.dataset)
        self.splits: Splits | None = None
        if reads_utterances(self.module):
            self.splits = Splits(config, self.module, seed, history, evaluation)
        self._saved, self._published = saved, published
        self._examples: dict[tuple[str, bool], Examples] = {}
        if not self.splits:
            self._refuse_audio_settings()

    @functools.cached_property
    def preprocessor(self) -> Preprocessor:
        """What the run folder keeps. Of a module's own preprocessor, a copy of the tokens."""
        if self._saved:
            return self._saved
        if self._published:
            self.utterance_splits("A published head")
        if self.splits:
            characters = self.splits.whole("train").characters
            if not characters:
                self.splits.usable("train")
                raise InputError(f"The training texts in {self.config.data_path} are all empty.")
            if self._published and are_phones(self._published):
                characters = self._training_phones(self._published)
            pieces = None
            if self.config.num_pieces and not self.config.tokens:
                keys = self.config.num_pieces, self.config.piece_algorithm
                pieces = train_pieces(
                    self.texts(), *keys, setting="data.num_pieces", tags=self.tags()
                )
            preprocessor = Preprocessor.from_config(
                self.config, characters, self.grapheme_targets, pieces, self._published
            )
            if self._published:
                _log_changes(preprocessor, self._published, characters)
            return preprocessor
        own = self._own_preprocessor
        graphemes = sorted(own.graphemes_to_index, key=own.graphemes_to_index.get)
        return Preprocessor(
            TokenTable(list(own.tokens)),
            graphemes,
            getattr(own, "lexicon", None),
            prepend_wordsep=self.config.prepend_wordsep,
            grapheme_targets=self.grapheme_targets,
        )

    def hypothesis(self, tokens: list[int]) -> str:
        """Predicted tokens as words parted by spaces."""
        preprocessor = self.preprocessor if self.splits else self._own_preprocessor
        return as_words(preprocessor.tokens_to_text(tokens), preprocessor.wordsep)

    def examples(self, split: str, training: bool = False) -> Examples:
        if (split, training) not in self._examples:
            self._examples[split, training] = self._open(split, training)
        return self._examples[split, training]

    def utterance_splits(self, purpose: str) -> Splits:
        if not self.splits:
            raise InputError(
                f"{purpose} reads audio and text, and {self.config.dataset} offers only a Dataset "
                "of features. Give the module a read_split (docs/data.md)."
            )
        return self.splits

    def check_fit_to_validate(self, splits: Iterable[str]) -> None:
        for split in splits:
            if self.splits:
                self.splits.check_fit_to_validate(split)

    def identities(self, split: str, training: bool = False) -> ndarray:
        """Those of a split's examples. A module's own `Dataset` gives none."""
        examples = self.examples(split, training)
        return examples.corpus.identities if isinstance(examples, CorpusExamples) else identity.NONE

    def inputs(self) -> Iterator[str | None]:
        """The files that have been read so far, or that the config names."""
        config = self.config
        yield from (config.data_path, config.tokens, config.lexicon, config.exclude)
        yield self.module.__file__
        yield from self.splits.subsets.files_read() if self.splits else ()

    def rejected(self, split: str) -> int:
        """Entries of a split that `on_error: skip` left out, as they give no text to score."""
        indexes = self.splits.whole(split).indexes if self.splits else []
        return sum(index.meta["rejected"] for index in indexes)

    def texts(self, split: str = "train", training: bool = True) -> Iterator[str]:
        """The normalised transcripts, one at a time."""
        if self.splits:
            return (utterance.text for utterance in self.splits.usable(split, training))
        examples = self.examples(split)
        return (examples.load(i, 0).reference for i in range(len(examples)))

    def tags(self) -> list[str]:
        """Those of the training text that are to be one token each."""
        units = self.splits.whole("train").characters if self.splits else ()
        return sorted(unit for unit in units if len(unit) > 1)

    def _training_phones(self, published: list[str]) -> collections.Counter[str]:
        phones = collections.Counter(phone for text in self.texts() for phone in text.split())
        unknown = [phone for phone in phones if WORDSEP + phone not in published]
        if sum(phones[phone] for phone in unknown) > phones.total() / 2:
            raise InputError(
                f"The published head writes phones, and the training texts have "
                f"{shortlist(map(repr, unknown))}. Write them as phones parted by spaces, or train "
                "a new head."
            )
        return phones

    def _open(self, split: str, training: bool) -> Examples:
        config = self.config
        if not self.splits:
            own = self._own_preprocessor
            # To a pretrained model, a module gives samples as one feature, or the encoder's states.
            is_input = config.num_features == self.frontend.num_features
            stage = Stage.FEATURES if is_input else Stage.STATES
            return ModuleExamples(self.module, own, config, split, self.seed, training, stage)
        corpus = self.splits.usable(split, training)
        if training:
            self._check_spelling(corpus)
        else:
            corpus = self.splits.each_once(corpus, split)
            if count := corpus.model_labelled.sum():
                log.warning(
                    f"A model labelled {count:,} texts of the {label(split)} split, so their "
                    "scores measure agreement with that model."
                )
        self._check_alphabet(corpus, split, training)
        cache = None
        # Scoring reads the audio in any case, so only an encoder's states are worth a cache there.
        if config.cache_features and (
            split == "train" or self.frontend.cached_stage is Stage.STATES
        ):
            speeds, root = (
                config.augment.speeds if training else [1.0],
                cache_root(config.cache_dir),
            )
            longest = math.inf if split == "train" else LONGEST_WINDOW_SECONDS
            cache = open_feature_cache(corpus, self.frontend, speeds, root, longest)
        seed = self.seed if training else None
        return CorpusExamples(corpus, self.preprocessor, self.frontend, config, seed, cache)

    def _check_spelling(self, corpus: Corpus) -> None:
        preprocessor, config = self.preprocessor, self.config
        if not (preprocessor.lexicon or preprocessor.pieces):
            return
        sample = [
            corpus[position] for position in range(0, len(corpus), len(corpus) // _SAMPLE + 1)
        ]
        words = dict.fromkeys(word for utterance in sample for word in utterance.text.split())
        if preprocessor.lexicon and config.text.version > 1 and has_words(words):
            if words.keys().isdisjoint(preprocessor.lexicon):
                raise InputError(
                    f"{config.lexicon} has none of the training words, such as "
                    f"{shortlist(map(repr, words), 3)}. Its own are such as "
                    f"{shortlist(map(repr, preprocessor.lexicon), 3)}. Write `word token ...` "
                    "on each line, or set data.text.fold_case if only the case differs."
                )
        elif preprocessor.pieces and not preprocessor.lexicon and config.tokens:
            forms = {
                word: preprocessor.pieces.rewrite(word) for word in [*words, *corpus.characters]
            }
            if changes := [
                f"{old!r} as {new!r}" for old, new in forms.items() if old.strip() != new
            ]:
                effect = "References follow it" if config.text.version > 1 else "References do not"
                log.warning(
                    f"{config.tokens} has a normaliser of its own, which writes "
                    f"{shortlist(changes)}. {effect}. A model from asr.wordpieces leaves the text "
                    "alone."
                )

    def _check_alphabet(self, corpus: Corpus, split: str, training: bool) -> None:
        preprocessor = self.preprocessor
        units = map(preprocessor.with_own_apostrophes, corpus.characters)
        letters = {unit.replace(" ", preprocessor.wordsep) for unit in units}
        if preprocessor.prepend_wordsep or preprocessor.append_wordsep or preprocessor.lexicon:
            letters.add(preprocessor.wordsep)
        aliases = {} if preprocessor.grapheme_targets else preprocessor.aliases
        # Reading every text takes minutes in a large corpus, and the alphabet usually spares it.
        if letters <= {*preprocessor.producible, *aliases}:
            return
        faults = ((utterance, preprocessor.unknown(utterance.text)) for utterance in corpus)
        utterance, unknown = next((pair for pair in faults if pair[1]), (None, []))
        if utterance and training:
            raise InputError(f"{utterance.origin}: {explain_unknown(unknown[0], self.config)}")
        if utterance:
            log.info(
                f"The {label(split)} split has characters that the tokens lack, such as "
                f"{shortlist(map(repr, dict.fromkeys(unknown)))} ({utterance.origin}). They count "
                "as errors."
            )

    @functools.cached_property
    def _own_preprocessor(self) -> Any:
        config = self.config
        seed_global_generators(self.seed)
        try:
            own = self.module.Preprocessor(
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
        targets = range(len(own.graphemes_to_index)) if indexes_graphemes else []
        if config.tokens and any(
            i >= own.num_tokens or own.to_text([i]) != own.tokens_to_text([i]) for i in targets
        ):
            raise InputError(
                f"Without a lexicon, the targets of {config.dataset} index its graphemes, and "
                f"{config.tokens} lists others. Add data.lexicon, or remove data.tokens."
            )
        if self._saved and list(own.tokens) != self._saved.tokens:
            raise InputError(
                f"{config.dataset} now gives other tokens than the run was trained with. "
                "Set data.tokens to the run's tokens.txt."
            )
        return own

    def _refuse_audio_settings(self) -> None:
        defaults = DataConfig.model_fields
        names = ["mix", "weight", "cache_features", "subword_sampling", "text"]
        names += ["min_duration", "max_duration", "augment", "num_pieces", "folds"]
        names += ["train_on_validation", "centre_bins", "append_wordsep", "exclude"]
        # A stored run's version of the text rules is no choice of the user's.
        text = self.config.text.model_copy(update={"version": 2, "tags": "token"})
        values = dict(self.config) | {"text": text}
        if unused := [name for name in names if values[name] != defaults[name].default]:
            log.warning(
                f"{self.config.dataset} has a Dataset of its own, so these settings have no "
                f"effect: {', '.join(f'data.{name}' for name in unused)}."
            )


def _log_changes(preprocessor: Preprocessor, published: list[str], units: Iterable[str]) -> None:
    if added := preprocessor.tokens[len(published) :]:
        log.info(
            f"The published head gains {len(added):,} tokens: {shortlist(map(repr, added), 30)}. "
            "data.text can normalise away those that you do not want."
        )
    if other_case := sorted(preprocessor.aliases.keys() & set(units)):
        first = other_case[0]
        log.info(
            f"The published head writes in one case, so {first!r} and its like count as "
            f"{preprocessor.aliases[first]!r}, in targets and in scores."
        )


def explain_unknown(unit: str, config: DataConfig) -> str:
    name = "the word separator '▁'" if unit == "▁" else repr(unit)
    if TAG.fullmatch(unit):
        return f"the tag {name} is not in {config.tokens}. Add it, or set data.text.tags to drop."
    if config.lexicon:
        return (
            f"{name} is not in {config.tokens}, and is needed to spell a word that "
            f"{config.lexicon} lacks. Add the word there, or the character to the tokens."
        )
    return (
        f"{name} is not in {config.tokens}. Add it there, set data.text to normalise it away, or "
        "remove data.tokens to take the alphabet from the training text. Other tokens need a "
        "new run."
    )
