"""The search and its scores in plain Python, as the reference for the kernels.

Nothing here is carried from letter to letter: a text's score is worked out from the whole text.
"""

import collections
import functools
import math
import statistics

import numpy as np

from asr.text.normalise import as_words


class PlainLm:
    """ARPA text in a dict, with natural logarithms."""

    def __init__(self, arpa):
        rows = [line.split("\t") for line in arpa.splitlines() if "\t" in line]
        self.table = {
            tuple(words.split(" ")): (math.log(10) * float(score), math.log(10) * float(*backoff))
            for score, words, *backoff in rows
        }
        self.words = [ngram[0] for ngram in self.table if len(ngram) == 1 and ngram[0][0] != "<"]

    def score(self, *ngram):
        if ngram in self.table:
            return self.table[ngram][0]
        return self.table.get(ngram[:-1], (0, 0))[1] + self.score(*ngram[1:])

    def scores(self, words):
        """Of each word, and of the sentence's end."""
        words = ["<s>", *(word if word in self.words else "<unk>" for word in words), "</s>"]
        return [self.score(*words[: end + 1]) for end in range(1, len(words))]


def word_scorer(lm, spelling, config, hotwords=()):
    """The weighted score of a text under a model of words, or -inf if the lexicon forbids it."""
    rare = statistics.median(lm.score(word) for word in lm.words)
    all_unknown = max(min(rare + math.log(len(lm.words)), math.log(0.5)) - lm.score("<unk>"), 0)

    def beyond_unk(word):
        spelled = config.unknown_score + config.spelling_weight * (
            all_unknown + sum(spelling.scores(word))
        )
        return max(spelled, rare - lm.score("<unk>")) if word in hotwords else spelled

    def score(text):
        unknown = [word for word in text.split() if word not in lm.words]
        if config.lexicon and set(unknown) - set(hotwords):
            return -math.inf
        total = sum(lm.scores(text.split())) + sum(map(beyond_unk, unknown))
        return (
            config.lm_weight * total
            + config.word_score * len(text.split())
            + config.hotword_score * hotword_letters(text, hotwords)
        )

    return score


def unit_scorer(lm, config):
    """The same under a model of characters or pieces, which are found by the longest match."""
    is_of_pieces = any(unit[0] == "▁" and unit != "▁" for unit in lm.words)
    separator = "▁" if any("▁" in unit for unit in lm.words) else ""

    def score(text):
        units = []
        for place, word in enumerate(text.split()):
            rest = separator + word if place or is_of_pieces else word
            while rest:
                units.append(max([rest[0], *filter(rest.startswith, lm.words)], key=len))
                rest = rest[len(units[-1]) :]
        unknown = sum(unit not in lm.words for unit in units)
        total = sum(lm.scores(units)) + config.unknown_score * unknown
        return config.lm_weight * total + config.word_score * len(units)

    return score


def hotword_letters(text, hotwords, gap=" "):
    """Over all the places where each hotword stands."""
    return sum(
        len(phrase.replace(" ", ""))
        for phrase in set(hotwords)
        for start in range(len(text) + 1)
        if f"{gap}{text}{gap}".startswith(f"{gap}{phrase}{gap}", start)
    )


def plain_search(labels, frames, transitions, score_text, beam_size):
    """The total score of each transcript that stays in the beam."""
    rank_text = functools.cache(lambda text: score_text(as_words(text)))
    beam = {("", None, ""): 0.0}  # By the text, the last class, and the token to repeat.
    for frame in frames.tolist():
        following = collections.defaultdict(lambda: -math.inf)
        for (text, last, repeatable), score in beam.items():
            for label, emitted in enumerate(frame):
                if transitions is not None:
                    emitted += (
                        transitions[0, label] if last is None else transitions[1 + label, last]
                    )
                written, token = (
                    ("", repeatable) if label == last else labels.write(label, repeatable)
                )
                longer = text + written
                key = as_words(longer) + "▁" * longer.endswith("▁"), label, token
                following[key] = np.logaddexp(following[key], score + emitted)
        ranked = sorted(following, key=lambda key: -following[key] - rank_text(key[0]))
        beam = {key: following[key] for key in ranked[:beam_size]}
    totals = collections.defaultdict(lambda: -math.inf)
    for (text, _, _), score in beam.items():
        totals[as_words(text)] = np.logaddexp(totals[as_words(text)], score + rank_text(text))
    return totals
