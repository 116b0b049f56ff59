"""The right letters, in any language."""

import io
import random

import pytest
import sentencepiece

from asr.config import TextConfig
from asr.support.errors import InputError
from asr.text import Preprocessor, normalise
from asr.text.fitting import TextFitter
from asr.text.scripts import has_words, split_units
from asr.text.tokens import TokenTable
from tests.helpers import read_rows, write_rows, write_text

CLEAN = {"fold_case": True, "remove_punctuation": True}
# A language, a sentence, and that sentence in lower case without its punctuation.
SENTENCES = [
    ("de", "Die Maße der STRAẞE, groß!", "die maße der straße groß"),
    ("tr", "Irmak İzmir’de İKİ ılık çay içti.", "ırmak izmir'de iki ılık çay içti"),
    ("az", "İşıq QAPIDADIR.", "işıq qapıdadır"),
    ("ca", "El COL·LEGI és nou, oi?", "el col·legi és nou oi"),
    ("fr", "L’Œuvre ﬁnale d'Émile.", "l'œuvre ﬁnale d'émile"),
    ("vi", "Tiê\u0301ng VIỆT rất đẹp!", "tiếng việt rất đẹp"),
    ("yo", "Ẹ KÚ Ọ̀SÁN, ọ̀rẹ́.", "ẹ kú ọ̀sán ọ̀rẹ́"),
    ("uz", "O‘zbek tili go‘zal.", "o'zbek tili go'zal"),
    ("el", "Ο ΔΡΌΜΟΣ είναι μακρύς.", "ο δρόμος είναι μακρύς"),
    ("uk", "П’ять «Їжаків» сплять.", "п'ять їжаків сплять"),
    ("hy", "Ինչպե՞ս ես։", "ինչպես ես"),
    ("ka", "გამარჯობა, მეგობარო!", "გამარჯობა მეგობარო"),
    ("he", "\u200fג׳ירפה בתנ״ך, כן?", "ג׳ירפה בתנ״ך כן"),
    ("ar", "مرحبًا، كيف حالك؟", "مرحبًا كيف حالك"),
    ("fa", "من می\u200cخواهم بروم\u200c.", "من می\u200cخواهم بروم"),
    ("hi", "मैं हिन्दी बोलता हूँ।", "मैं हिन्दी बोलता हूँ"),
    ("si", "ශ්\u200dරී ලංකාව.", "ශ්\u200dරී ලංකාව"),
    ("ta", "வணக்கம், நண்பரே!", "வணக்கம் நண்பரே"),
    ("am", "ሰላም፡ነው።", "ሰላም ነው"),
    ("th", "ฉันดื่ม\u200bน้ำทุกวัน", "ฉันดื่มน้ำทุกวัน"),
    ("km", "ខ្ញុំស្រឡាញ់អ្នក។", "ខ្ញុំស្រឡាញ់អ្នក"),
    ("bo", "བཀྲ་ཤིས་བདེ་ལེགས།", "བཀྲ་ཤིས་བདེ་ལེགས"),
    ("zh", "他说：“你好，世界！”", "他说你好世界"),
    ("ja", "今日は、コーヒーを飲む。", "今日はコーヒーを飲む"),
    ("ko", "안녕하세요, 친구!", "안녕하세요 친구"),
]


@pytest.fixture
def with_texts(tmp_path, corpus, open_data):
    def with_texts(texts, **settings):
        rows = [
            {"audio": str(corpus / f"train{n}.wav"), "text": text} for n, text in enumerate(texts)
        ]
        write_rows(tmp_path / "train.json", rows)
        others = [row | {"audio": str(corpus / "test0.wav")} for row in rows]
        write_rows(tmp_path / "validation.json", others)
        return open_data(tmp_path, "manifest", **settings)

    return with_texts


def read_back(data):
    """What a faultless model would write of each training text, which must be its reference."""
    examples = data.examples("train", training=True)
    loaded = [examples.load(position, 0) for position in range(len(examples))]
    texts = [data.decode(example.target.tolist()) for example in loaded]
    assert texts == [example.reference for example in loaded]
    return texts


@pytest.mark.parametrize("pieces", [False, True], ids=["letters", "pieces"])
@pytest.mark.parametrize(
    ("language", "text", "expected"), SENTENCES, ids=[row[0] for row in SENTENCES]
)
def test_a_sentence_comes_back_as_its_readers_write_it(
    with_texts, tmp_path, language, text, expected, pieces
):
    size = {"num_pieces": len(set(expected + " ")) + 3, "piece_algorithm": "bpe"} if pieces else {}
    data = with_texts([text], text={"language": language, **CLEAN}, **size)
    assert read_back(data) == [expected]
    data.tokenizer.save(tmp_path)
    loaded = Preprocessor.load(tmp_path)
    assert loaded.tokens_to_text(loaded.to_index(text).tolist()).replace("▁", " ") == expected


def test_a_dotted_capital_i_needs_no_language():
    assert normalise("İki Irmak", TextConfig(fold_case=True)) == "iki irmak"


def test_normalising_twice_changes_nothing():
    rng, alphabet = random.Random(0), [*"aIİßΣ好น'·.-[]<> \u200b\u200c\u0301م", "[Noise]"]
    for _ in range(3000):
        config = TextConfig(fold_case=rng.random() < 0.5, remove_punctuation=rng.random() < 0.5)
        once = normalise("".join(rng.choices(alphabet, k=rng.randint(0, 8))), config)
        assert normalise(once, config) == once and "\u200b" not in once


def test_invisible_marks_are_dropped_and_named(with_texts):
    data = with_texts(["yes no", "yes\u200b g\xado\u200e"])
    assert read_back(data) == ["yes no", "yes go"]
    assert "line 2" in data.splits.whole("train").indexes[0].meta["notes"][0]


TAGGED = ["Yes, [NOISE] go", "<unk> no [long pause]"]


@pytest.mark.parametrize("size", [{}, {"num_pieces": 11, "piece_algorithm": "bpe"}])
def test_a_tag_is_one_token(with_texts, size):
    data = with_texts(TAGGED, text=CLEAN, **size)
    assert read_back(data) == ["yes [noise] go", "<unk> no [long_pause]"]
    assert {"[noise]", "<unk>"} <= set(data.tokenizer.tokens)
    assert "[" not in data.tokenizer.tokens


def test_a_tag_is_dropped_if_the_config_says_so(with_texts):
    assert read_back(with_texts(TAGGED, text={"tags": "drop", **CLEAN})) == ["yes go", "no"]


def test_a_tag_in_the_tokens_file_is_that_token(with_texts, tmp_path):
    tokens = str(write_text(tmp_path / "tokens", "\n".join([*"▁yesgon", "[NOISE]"])))
    data = with_texts(TAGGED[:1], text=CLEAN, tokens=tokens)
    assert read_back(data) == ["yes [NOISE] go"]
    with pytest.raises(InputError, match=r"line 2: the tag '<unk>' .* data.text.tags"):
        read_back(with_texts(TAGGED, text=CLEAN, tokens=tokens))


@pytest.mark.parametrize("criterion", ["ctc", "transducer"])
def test_check_points_out_tags_and_they_train(project, criterion):
    listing = project.own_corpus() / "train.json"
    write_rows(listing, [row | {"text": f"[hum] {row['text']}"} for row in read_rows(listing)])
    flags = ["--config", project.config, "--override", f"criterion_type={criterion}"]
    assert "each one token (data.text.tags chooses): [hum] x17" in project.call("check", *flags)
    project.train(f"criterion_type={criterion}", "optim.epochs=1")
    assert project.epochs()[0]["train"]["too_long"] == 0


def test_references_follow_a_sentencepiece_models_own_normaliser(with_texts, tmp_path, capfd):
    texts, model = ["1º de 2ª", "５ ｋｍ"], io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, model_type="char", minloglevel=2
    )
    (tmp_path / "pieces.model").write_bytes(model.getvalue())
    assert read_back(with_texts(texts, tokens=str(tmp_path / "pieces.model"))) == [
        "1o de 2a",
        "5 km",
    ]
    assert "writes '1º' as '1o'" in capfd.readouterr().err


@pytest.mark.parametrize(
    "lexicon",
    [
        "go\tG OW\nno  N OW\nstop\tS\tT AA P",
        "go,G OW\nno,N OW\nstop,S T AA P",
        "go;G;OW;;\nstop;S;T;AA;P",
    ],
)
def test_an_untidy_lexicon_reads_like_a_clean_one(with_texts, tmp_path, lexicon):
    tokens = write_text(tmp_path / "tokens", "▁\nG\nN\nOW\nS\nT\nAA\nP")
    data = with_texts(
        ["stop go"], tokens=str(tokens), lexicon=str(write_text(tmp_path / "lexicon", lexicon))
    )
    assert data.tokenizer.spell("stop go") == ["▁", "S", "T", "AA", "P", "▁", "G", "OW"]


def test_a_lexicon_without_any_training_word_is_refused(with_texts, tmp_path):
    with pytest.raises(InputError, match="has none of the training words"):
        read_back(with_texts(["go on"], lexicon=str(write_text(tmp_path / "lexicon", "GO g o"))))


@pytest.mark.parametrize(
    "units",
    [
        ["วั", "น", "นี้", "ไม่", "น้ำ", "เรา"],
        ["我", "用", "iPhone", "[笑声]", "了。"],
        ["きょ", "う", "コー"],
        ["ខ្ញុំ", "ស្រ"],
        ["hello"],
    ],
)
def test_a_unit_is_a_character_with_its_marks(units):
    assert split_units("".join(units)) == units


def test_text_has_words_unless_its_script_leaves_them_unmarked():
    assert has_words(["今天 天气 很 好"]) and has_words(["we say 你好 here"]) and has_words([""])
    assert not has_words(["今天天气很好", "好"]) and not has_words(["วันนี้อากาศดี ฉันไปตลาด"])


@pytest.mark.parametrize(("trained", "other"), ["'’", "’'", "'ʼ"])
def test_an_apostrophe_is_scored_in_the_form_that_the_run_writes(trained, other):
    preprocessor = Preprocessor(TokenTable([*"▁ints", trained]), [])
    assert preprocessor.reference(f"isn{other}t") == f"isn{trained}t"
    assert preprocessor.unknown(f"isn{other}t") == []
    assert TextFitter(preprocessor).fit(f"isn{other}t") == f"isn{trained}t"
    both = Preprocessor(TokenTable([*"▁ints", trained, other]), [])
    assert both.reference(f"isn{other}t") == f"isn{other}t"
