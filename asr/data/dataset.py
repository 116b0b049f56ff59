"""`Data` holds all the data of a job: its dataset module, preprocessor, front end and splits."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import cast

import numpy as np
from numpy import ndarray

from asr.config import DataConfig, EvaluationConfig
from asr.data.batching.examples import CorpusExamples, Examples
from asr.data.batching.plan import LONGEST_WINDOW_SECONDS
from asr.data.batching.windows import WindowExamples, WindowPlan
from asr.data.cache import cache_root
from asr.data.corpus.corpus import Corpus
from asr.data.corpus.holdout import History, Holdout
from asr.data.corpus.splits import Splits, label
from asr.data.features.cache import open_feature_cache
from asr.data.features.frontend import Frontend, LogMel, Stage
from asr.data.readers.columns import find_column
from asr.data.readers.modules import load_module
from asr.data.utterance import Utterance
from asr.support.errors import InputError, shortlist, suggest
from asr.support.log import log
from asr.text import Preprocessor
from asr.text.normalise import WORDSEP
from asr.text.normalised import lacking_in
from asr.text.pieces import train_pieces
from asr.text.preprocessor import are_phones
from asr.text.published import PublishedPieces, PublishedTokenizer
from asr.text.scripts import TAG, has_words

_SAMPLE_SIZE = 1000  # The training texts that a lexicon or a sentencepiece model is checked on.


class Data:
    """The data of a dataset module that reads utterances.

    `saved` is a run's own preprocessor; without it, one is made from the training text. The front
    end is log-mel unless one is given. With `grapheme_targets`, targets index the graphemes rather
    than the tokens. `published` are the tokens of a head to keep.
    """

    is_thread_safe = True
    rewrites_tokens = False  # If True, only `decode` gives a hypothesis the references' form.
    window_plan: WindowPlan | None = None  # Set for a model whose windows have a fixed length.

    def __init__(
        self,
        config: DataConfig,
        seed: int,
        saved: Preprocessor | None = None,
        frontend: Frontend | None = None,
        grapheme_targets: bool = False,
        history: History | None = None,
        published: list[str] | PublishedPieces | None = None,
        evaluation: EvaluationConfig | None = None,
        holds_out: bool = True,
    ) -> None:
        self.config, self.seed, self.grapheme_targets = config, seed, grapheme_targets
        self.frontend = frontend or LogMel(
            config.num_features, config.sample_rate, config.centre_bins
        )
        self.module, self.history = load_module(config.dataset), history or History()
        self._saved, self._published = saved, published
        self._evaluation, self._holds_out = evaluation, holds_out
        self._examples: dict[tuple[str, bool], Examples] = {}

    @functools.cached_property
    def splits(self) -> Splits:
        splits = Splits(self.config, self.module, self.seed, self.history, self._evaluation)
        splits.held_out = splits.held_out if self._holds_out else []
        return splits

    @functools.cached_property
    def tokenizer(self) -> Preprocessor:
        return self._saved or self._new_tokenizer()

    @property
    def decode(self) -> Callable[[list[int]], str]:
        """The function from predicted tokens to the words that are scored."""
        return self.tokenizer.decode

    @property
    def holdout(self) -> Holdout:
        return self.splits.holdout

    def examples(self, split: str, training: bool = False) -> Examples:
        if (split, training) not in self._examples:
            self._examples[split, training] = self._open(split, training)
        return self._examples[split, training]

    def utterance_splits(self, purpose: str) -> Splits:
        """Return the splits for a `purpose` that needs each utterance's audio and text."""
        return self.splits

    def utterances(self, split: str, training: bool = False) -> Corpus | list[Utterance]:
        return self.splits.usable(split, training)

    def seconds(self, split: str, training: bool = False) -> ndarray:
        return self.splits.usable(split, training).seconds

    def identities(self, split: str, training: bool = False) -> ndarray:
        return cast(CorpusExamples, self.examples(split, training)).corpus.identities

    def count_audio(self, splits: Iterable[str]) -> dict[str, tuple[int, int]]:
        """Count each split's utterances whose audio is absent, and all of its utterances."""
        corpora = {name: self.splits.whole(name) for name in splits}
        # A large mix would hide the loss of a small corpus.
        for corpus in (self.config, *self.config.mix) if self.config.mix else ():
            corpora[f"train ({corpus.data_path})"] = self.splits.subsets.of("train", corpus)
        return {
            name: (int(np.isnan(corpus.seconds).sum()), len(corpus))
            for name, corpus in corpora.items()
        }

    def check_validation_splits(self, splits: Iterable[str]) -> None:
        for split in splits:
            self.splits.check_validation_split(split)

    def inputs(self) -> Iterator[str | None]:
        """Yield the files that have been read so far, or that the config names."""
        config = self.config
        yield from (config.data_path, config.tokens, config.lexicon, config.exclude)
        yield from (*config.corrections, self.module.__file__)
        yield from self.splits.subsets.files_read()

    def rejected(self, split: str) -> int:
        """Count the entries that `on_error: skip` left out of a split because they have no text."""
        return sum(index.meta["rejected"] for index in self.splits.whole(split).indexes)

    def texts(self, split: str = "train", training: bool = True) -> Iterator[str]:
        """Yield the normalised transcripts."""
        return (utterance.text for utterance in self.utterances(split, training))

    def tags(self) -> list[str]:
        """Return the tags of the training text that are to be one token each."""
        return sorted(unit for unit in self.splits.whole("train").characters if len(unit) > 1)

    def _new_tokenizer(self) -> Preprocessor:
        config, published, pieces = self.config, self._published, None
        characters = self.splits.whole("train").characters
        if not characters:
            self.splits.usable("train")
            raise InputError(f"The training texts in {config.data_path} are all empty.")
        if isinstance(published, PublishedPieces):
            extended = PublishedTokenizer.for_text(published, config, characters)
            _log_published_head_changes(extended, published.tokens, characters)
            _warn_of_unteaching(characters, published.tokens)
            return extended
        if published and are_phones(published):
            characters = self._training_phones(published)
        if config.num_pieces and not config.tokens:
            keys = config.num_pieces, config.piece_algorithm
            pieces = train_pieces(self.texts(), *keys, setting="data.num_pieces", tags=self.tags())
        tokenizer = Preprocessor.from_config(
            config, characters, self.grapheme_targets, pieces, published
        )
        if published:
            _log_published_head_changes(tokenizer, published, characters)
        return tokenizer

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
        corpus = self.splits.usable(split, training)
        if training:
            self._check_spelling(corpus)
        else:
            corpus = self.splits.without_repeats(corpus, split)
            self._check_columns(corpus, split)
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
            speeds = config.augment.speeds if training else [1.0]
            longest = math.inf if split == "train" else LONGEST_WINDOW_SECONDS
            root = cache_root(config.cache_dir)
            cache = open_feature_cache(corpus, self.frontend, speeds, root, longest)
        seed = self.seed if training else None
        arguments = corpus, self.tokenizer, self.frontend, config, seed, cache
        if training and self.window_plan:
            return WindowExamples(self.window_plan, *arguments)
        return CorpusExamples(*arguments)

    def _check_columns(self, corpus: Corpus, split: str) -> None:
        names = {name for index in corpus.indexes for name in index.meta["columns"]}
        for wanted in self.config.score_by:
            if not find_column(wanted, names):
                hint = suggest(wanted, names) if names else "Its layout has none."
                raise InputError(
                    f"data.score_by: the {label(split)} split of {self.config.data_path} has no "
                    f"column {wanted}. {hint}"
                )

    def _check_spelling(self, corpus: Corpus) -> None:
        tokenizer, config = self.tokenizer, self.config
        if not (tokenizer.lexicon or tokenizer.pieces):
            return
        sample = map(corpus.__getitem__, range(0, len(corpus), len(corpus) // _SAMPLE_SIZE + 1))
        words = dict.fromkeys(word for utterance in sample for word in utterance.text.split())
        if tokenizer.lexicon and config.text.version > 1 and has_words(words):
            if words.keys().isdisjoint(tokenizer.lexicon):
                raise InputError(
                    f"{config.lexicon} has none of the training words, such as "
                    f"{shortlist(map(repr, words), 3)}. Its own are such as "
                    f"{shortlist(map(repr, tokenizer.lexicon), 3)}. Write `word token ...` "
                    "on each line, or set data.text.fold_case if only the case differs."
                )
        elif tokenizer.pieces and not tokenizer.lexicon and config.tokens:
            forms = {word: tokenizer.pieces.rewrite(word) for word in [*words, *corpus.characters]}
            changes = [f"{old!r} as {new!r}" for old, new in forms.items() if old.strip() != new]
            if changes:
                effect = "References follow it" if config.text.version > 1 else "References do not"
                log.warning(
                    f"{config.tokens} has a normaliser of its own, which writes "
                    f"{shortlist(changes)}. {effect}. A model from asr.wordpieces leaves the text "
                    "alone."
                )

    def _check_alphabet(self, corpus: Corpus, split: str, training: bool) -> None:
        tokenizer = self.tokenizer
        units = map(tokenizer.unify_apostrophes, corpus.characters)
        letters = {unit.replace(" ", tokenizer.wordsep) for unit in units}
        if tokenizer.prepend_wordsep or tokenizer.append_wordsep or tokenizer.lexicon:
            letters.add(tokenizer.wordsep)
        aliases = {} if tokenizer.grapheme_targets else tokenizer.aliases
        # Reading every text takes minutes in a large corpus, and the alphabet usually spares it.
        if tokenizer.spells_anything or letters <= {*tokenizer.producible, *aliases}:
            return
        for utterance in corpus:
            if unknown := tokenizer.unknown(utterance.text):
                if training:
                    reason = explain_unknown(unknown[0], self.config)
                    raise InputError(f"{utterance.origin}: {reason}")
                log.info(
                    f"The {label(split)} split has characters that the tokens lack, such as "
                    f"{shortlist(map(repr, dict.fromkeys(unknown)))} ({utterance.origin}). They "
                    "count as errors."
                )
                return


def _log_published_head_changes(
    tokenizer: Preprocessor, published: list[str], units: Iterable[str]
) -> None:
    if added := tokenizer.tokens[len(published) :]:
        log.info(
            f"The published head gains {len(added):,} tokens: {shortlist(map(repr, added), 30)}. "
            "data.text can normalise away those that you do not want."
        )
    if other_case := sorted(tokenizer.aliases.keys() & set(units)):
        first = other_case[0]
        log.info(
            f"The published head or the training text has one case, so {first!r} and its like "
            f"count as {tokenizer.aliases[first]!r}, in targets and in scores."
        )


def _warn_of_unteaching(characters: collections.Counter[str], published: list[str]) -> None:
    if lacking := " or ".join(lacking_in(characters, published)):
        log.warning(
            f"The training texts have no {lacking}, so fine-tuning will teach the model to write "
            "none. If you want it kept, restore it in the texts before you train."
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
