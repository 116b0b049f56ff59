import itertools
import random

from asr.curation.cutter import cut, inside_words
from asr.text.transcripts import Word


def words_with(pauses, seconds=0.4):
    starts = itertools.accumulate([1.0, *(pause + seconds for pause in pauses)])
    return [Word("a", start, start + seconds, 1.0) for start in starts]


def test_cuts_hold_each_word_once_and_keep_their_limits():
    rng = random.Random(0)
    for _ in range(50):
        words = words_with(
            [rng.choice([0, 0.04, 0.1, 0.3, 0.9, 3]) for _ in range(rng.randrange(80))]
        )
        bounds, longest = (0.8, words[-1].end + 0.1), rng.uniform(2, 20)
        cuts = cut(
            words, [False] * len(words), [rng.random() < 0.1 for _ in words], bounds, longest
        )
        assert [word for own in cuts for word in words[own.words]] == words
        edges = [bounds[0], *(edge for own in cuts for edge in own[1:]), bounds[1]]
        assert all(one <= other + 1e-3 for one, other in itertools.pairwise(edges))
        for span, start, end in cuts:
            assert start - 1e-3 <= words[span][0].start and words[span][-1].end <= end + 1e-3
            assert end - start <= longest + 1e-3
            assert all(b.start - a.end < 3 for a, b in itertools.pairwise(words[span]))


def test_a_sentences_end_comes_before_a_pause_and_a_pause_before_running_speech():
    pauses = [0.02] * 39
    pauses[14], pauses[24] = 0.2, 0.3
    words, apart, ends = words_with(pauses), [False] * 40, [False] * 40
    assert [own.words.stop for own in cut(words, apart, ends, (0, 99), 15)] == [25, 40]
    ends[14] = True
    assert [own.words.stop for own in cut(words, apart, ends, (0, 99), 15)] == [15, 40]
    continues = [number == 15 for number in range(40)]
    assert [own.words.stop for own in cut(words, continues, ends, (0, 99), 15)] == [25, 40]


def test_characters_are_inside_words_only_where_the_text_marks_its_words():
    words = [Word(character, 0, 1, 1) for character in "天地人和天地"]
    assert inside_words(words, [True, False] * 3) == [False, True] * 3
    assert inside_words(words, [True] + [False] * 5) == [False] * 6
