"""Long recordings with ELAN, TextGrid and subtitle files beside them."""

import random
import struct

import numpy as np
import pytest
import soundfile

from asr.support.errors import InputError
from tests.helpers import write_rows, write_text

pympi = pytest.importorskip("pympi")
praatio = pytest.importorskip("praatio.textgrid")

TURNS = {
    "Ann": [(0.5, 1.25, 'she said "né" & <left>'), (4.0, 5.5, "ari ari")],
    "Bo": [(1.2, 3.0, "ไม่ใช่ item [2]:")],
}
EXPECTED = sorted((*turn, name) for name, turns in TURNS.items() for turn in turns)


@pytest.fixture
def folder(tmp_path):
    soundfile.write(tmp_path / "talk.wav", np.random.default_rng(0).normal(0, 0.1, 80000), 8000)
    return tmp_path


@pytest.fixture
def read(folder, open_data):
    def read(path=folder, **settings):
        settings |= {"text": {"tags": "letters"}}
        corpus = open_data(path, train_on_validation=True, **settings).splits.usable("train")
        return sorted(
            (start, round(start + seconds, 6), own.text, own.speaker)
            for own in corpus
            for start, seconds in [own.audio[1:3]]
        )

    return read


def make_eaf(turns=TURNS):
    eaf = pympi.Eaf()
    eaf.add_linguistic_type("gloss", "Symbolic_Association", timealignable=False)
    for name, own in turns.items():
        eaf.add_tier(f"tier of {name}", part=name)
        eaf.add_tier(f"ft@{name}", "gloss", parent=f"tier of {name}")
        for start, end, text in own:
            eaf.add_annotation(f"tier of {name}", round(start * 1000), round(end * 1000), text)
            eaf.add_ref_annotation(f"ft@{name}", f"tier of {name}", start * 1000 + 1, "in English")
    return eaf


def write_grid(path, turns=TURNS, form="long_textgrid"):
    grid = praatio.Textgrid()
    for name, own in turns.items():
        grid.addTier(praatio.IntervalTier(name, own, 0, 10))
    grid.addTier(praatio.PointTier("tones", [(1.0, "H*")], 0, 10))
    grid.save(str(path), form, includeBlankSpaces=True, minimumIntervalLength=None)


def test_elan_gives_its_independent_tiers_or_those_that_are_named(folder, read):
    make_eaf().to_file(folder / "talk.eaf")
    assert read() == read(folder / "talk.eaf") == EXPECTED
    assert read(tiers="ft@*") == [(*turn[:2], "in English", turn[3]) for turn in EXPECTED]
    with pytest.raises(InputError, match=r"talk.eaf has no tier 'tx', only .*'ft@Ann'.*data.tiers"):
        read(tiers=["tx"])


def test_elans_time_origin_shifts_the_times(folder, read):
    eaf = make_eaf()
    eaf.add_linked_file("file:///C:/films/talk.mp4", mimetype="video/mp4", time_origin=9000)
    eaf.add_linked_file("file:///C:/my%20sounds/Talk.wav", time_origin=2000)
    eaf.to_file(folder / "talk.eaf")
    assert read() == [(start + 2, end + 2, *rest) for start, end, *rest in EXPECTED]


def test_the_words_of_a_subdivision_are_joined_in_their_order(folder, read):
    eaf = make_eaf({"Ann": [(1.0, 2.0, "a b c")]})
    eaf.add_tier("symbolic", "gloss", parent="tier of Ann")
    eaf.add_tier("timed", parent="tier of Ann")
    parent, (first, last, *_) = next(iter(eaf.tiers["tier of Ann"][0].items()))
    for key, before, text in [("a93", "a92", "c"), ("a91", None, "a"), ("a92", "a91", "b")]:
        eaf.tiers["symbolic"][1][key] = (parent, text, before, None)
    eaf.timeslots["ts99"] = None
    eaf.tiers["timed"][0].update(a94=(first, "ts99", "a", None), a95=("ts99", last, "b c", None))
    eaf.to_file(folder / "talk.eaf")
    assert read(tiers="symbolic") == read(tiers="timed") == [(1.0, 2.0, "a b c", "Ann")]


@pytest.mark.parametrize("form", ["long_textgrid", "short_textgrid", "normal", "short", "binary"])
def test_textgrids_in_each_form_of_both_libraries(folder, read, form):
    if form.endswith("textgrid"):
        write_grid(folder / "talk.TextGrid", form=form)
    else:
        grid = pympi.TextGrid(xmax=10)
        for name, turns in TURNS.items():
            tier = grid.add_tier(name)
            for turn in turns:
                tier.add_interval(*turn)
        grid.to_file(folder / "talk.TextGrid", mode=form)
    assert read() == EXPECTED


def test_any_label_and_time_of_a_textgrid_reads_back(folder, read):
    rng, parts = (
        random.Random(0),
        ['"', '""', "\n", "\n\n", " ", "a", "é", "-5", "1e-3", "xmax = 2"],
    )
    times = [1e-05, *sorted(round(rng.uniform(1, 10), 3) for _ in range(39))]
    texts = [f"a{''.join(rng.choices(parts, k=5))}b" for _ in range(20)]
    turns = list(zip(times[::2], times[1::2], texts))
    write_grid(folder / "talk.TextGrid", {"transcript": turns})
    assert read() == [(start, end, " ".join(text.split()), "") for start, end, text in turns]


def test_tiers_that_cover_the_same_speech_must_be_chosen_among(folder, read):
    phones = [(0.5, 1.0, "S"), (4.0, 5.0, "AA")]
    write_grid(folder / "talk.TextGrid", {"Ann - words": TURNS["Ann"], "Ann - phones": phones})
    with pytest.raises(InputError, match=r"'Ann - words' and 'Ann - phones' cover .*data\.tiers"):
        read()
    assert read(tiers="* - words") == [turn for turn in EXPECTED if turn[3] == "Ann"]
    write_grid(folder / "talk.TextGrid", {"Ann": TURNS["Ann"], "English": [(0.5, 1.25, "so far")]})
    with pytest.raises(InputError, match="'Ann' and 'English' cover"):
        read()
    write_grid(folder / "talk.TextGrid", {"Ann": TURNS["Ann"], "Bo": [(4.2, 4.5, "mhm")]})
    assert len(read()) == 3


SRT = """1
00:00:00,500 --> 00:00:01,250 X1:40 X2:600 Y1:20 Y2:50
{\\an8}<i>It is</i> <font color="#ffff00">1 < 2
&amp; <unk>.</font>

2
00:00:01.300 --> 00:00:03,000
- ANN: (sighs) Yes?\\N- No.

3
00:00:03,000 --> 00:00:04,000
♪ ♪

4
00:00:04,000 --> 00:00:05,500
今日は
晴れ
"""
VTT = """WEBVTT - a title
Kind: captions

STYLE
::cue(b) { color: red }

NOTE nothing --> that is said

intro
00:00.500 --> 00:01.250 align:start position:10%
<b.loud>It<00:00:00.700><c> is</c></b> 1 &lt; 2
&amp;&nbsp;&lt;unk&gt;.

00:00:01.300 --> 00:00:03.000
<v.first ANN>Yes?</v>
&gt;&gt; No.

00:04.000 --> 00:05.500
<ruby>今日<rt>きょう</rt></ruby>は
晴れ
"""
CUES = [(0.5, 1.25, "It is 1 < 2 & <unk>.", ""), (1.3, 3.0, "Yes? No.", "ANN")]
CUES += [(4.0, 5.5, "今日は晴れ", "")]


@pytest.mark.parametrize(("name", "text"), [("talk.srt", SRT), ("TALK.en-GB.VTT", VTT)], ids=[0, 1])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_markup_is_no_text(folder, read, name, text, encoding):
    (folder / name).write_bytes(text.replace("\n", " \r\n").encode(encoding))
    assert read() == CUES


def test_the_lines_of_rolling_captions_are_read_once(folder, read):
    cues = [" \nwe<00:00:01.100><c> go</c>", "we go\n ", "we go\nhome", "home\n ", "home\nnow"]
    times = ["01.000", "02.000", "02.010", "03.000", "03.010", "04.000"]
    blocks = [f"00:{a} --> 00:{b}\n{cue}\n\n" for a, b, cue in zip(times, times[1:], cues)]
    write_text(folder / "talk.en.vtt", "WEBVTT\n\n" + "".join(blocks))
    write_rows(folder / "talk.info.json", [{"title": "A talk", "filename": "talk.wav"}])
    assert read() == [(1.0, 2.0, "we go", ""), (2.01, 3.0, "home", ""), (3.01, 4.0, "now", "")]


def test_subtitles_in_two_languages_are_two_tiers_and_an_export_is_no_second_text(folder, read):
    write_text(folder / "talk.en.srt", SRT)
    write_text(folder / "talk.de.vtt", VTT.replace("Yes", "Ja"))
    with pytest.raises(InputError, match="cover the same speech"):
        read()
    assert read(tiers="en") == CUES
    make_eaf().to_file(folder / "talk.eaf")
    assert read() == EXPECTED


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("talk.srt", SRT.replace("00:00:03,000 -->", "00:03 -->"), "line 11: these times"),
        ("talk.srt", f"Made by me\n\n{SRT}", "line 1: no cue starts here"),
        ("talk.srt", SRT.replace("05,500", "03,500"), "line 15: it ends before it starts"),
        ("talk.srt", SRT.replace("05,500", "15,500"), "line 15: .* lies outside"),
        ("talk.vtt", VTT.replace("00:04.000", "00:04,000"), "line 18: these times"),
        ("talk.vtt", VTT.replace("WEBVTT", ""), "does not start with WEBVTT"),
        ("talk.eaf", "<ANNOTATION_DOCUMENT>", "no whole ELAN file .*line 1"),
        ("talk.TextGrid", 'File type = "ooTextFile"\n', "no whole TextGrid"),
    ],
    ids=range(8),
)
def test_a_broken_file_is_named(folder, read, name, text, message):
    write_text(folder / name, text)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read()


def test_nothing_is_passed_over_in_silence_and_a_change_is_seen(folder, read):
    write_text(folder / "talk.srt", SRT)
    assert read() == CUES
    write_text(folder / "talk.srt", SRT.replace("Yes", "Well"))
    assert read()[1][2] == "Well? No."
    write_text(folder / "other.srt", SRT)
    with pytest.raises(InputError, match=r"other\.srt: it has no audio"):
        read()
    (folder / "other.srt").rename(folder / "other.wav")
    with pytest.raises(InputError, match=r"other\.wav: it has no annotation file"):
        read()


def test_a_spreadsheet_of_metadata_is_no_list_of_audio(folder, open_data):
    write_text(folder / "talk.srt", SRT)
    subtitles = list(open_data(folder).texts())
    (folder / "metadata.xlsx").write_bytes(b"PK\x03\x04")
    assert list(open_data(folder).texts()) == subtitles
    write_text(folder / "metadata.csv", "file_name,text\ntalk.wav,listed\n")
    assert list(open_data(folder).texts()) == ["listed"]


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.tsv", "metadata.txt", "sessions.csv"])
@pytest.mark.parametrize("table", ["speaker,age\nAnn,61\n", "file;speaker\ntalk.wav;Ann\n", "\n"])
def test_a_table_without_texts_leaves_them_to_the_annotations(folder, read, name, table):
    write_text(folder / "talk.srt", SRT)
    write_text(folder / name, table)
    assert read() == CUES


def test_a_table_whose_text_column_is_named_comes_before_subtitles(folder, open_data):
    write_text(folder / "talk.srt", SRT)
    write_text(folder / "metadata.csv", "file,spelling\ntalk.wav,listed\n")
    assert list(open_data(folder, columns={"text": "spelling"}).texts()) == ["listed"]


def test_a_list_of_audio_comes_before_subtitles_beside_it(folder, open_data):
    write_text(folder / "talk.srt", SRT)
    write_rows(folder / "clips.json", [{"audio": "talk.wav", "text": "listed"}])
    assert list(open_data(folder).texts()) == ["listed"]
    files, inner = [*folder.iterdir()], folder / "unpacked"
    inner.mkdir()
    for path in files:
        path.rename(inner / path.name)
    assert list(open_data(folder).texts()) == ["listed"]


@pytest.mark.parametrize(
    ("name", "label"),
    [("ref@Ann", "story.{}"), ("Ann", "{}"), ("Ann", "x"), ("Ann", "Ann"), ("notes", "she coughs")],
)
def test_a_tier_that_may_not_be_the_speech_is_refused_until_one_is_named(folder, read, name, label):
    eaf = pympi.Eaf()
    eaf.add_linguistic_type("child", "Symbolic_Association", timealignable=False)
    eaf.add_tier(name)
    eaf.add_tier("orth", "child", parent=name)
    for number in range(3):
        eaf.add_annotation(name, 1000 * number, 1000 * number + 900, label.format(number))
        eaf.add_ref_annotation("orth", name, 1000 * number + 1, "the kite")
    eaf.to_file(folder / "talk.eaf")
    with pytest.raises(InputError, match=rf"{name}' may not be what is said.*'orth'.*data.tiers"):
        read()
    assert [row[2] for row in read(tiers="orth")] == ["the kite"] * 3


def test_a_binary_textgrid_has_any_letters(folder, read):
    def wide(text):
        return struct.pack(">HH", 0xFFFF, len(text)) + text.encode("utf-16-be")

    content = b"ooBinaryFile\x08TextGrid" + struct.pack(">dd?i", 0, 10, True, 2)
    content += b"\x08TextTier\0\1p" + struct.pack(">ddid", 0, 10, 1, 1) + b"\0\1H"
    content += b"\x0cIntervalTier" + wide("민수") + struct.pack(">ddi", 0, 10, 2)
    content += struct.pack(">dd", 0, 1) + wide("안녕 𠮷") + struct.pack(">dd", 1, 2) + b"\0\2ok"
    (folder / "talk.TextGrid").write_bytes(content)
    assert read() == [(0, 1, "안녕 𠮷", "민수"), (1, 2, "ok", "민수")]
    (folder / "talk.TextGrid").write_bytes(content[:-1])
    with pytest.raises(InputError, match="no whole TextGrid"):
        read()


@pytest.mark.parametrize(
    ("cues", "speakers"),
    [
        (["Ann Lee: one", "Bo (he/him): two", "Ann Lee: three", "Bo (he/him): four"], "ABAB"),
        (
            ["ann@example.org: one", "two", "ann@example.org: three", "ann@example.org: four"],
            "a aa",
        ),
        (["[Ann Lee] one", "[Bo] two", "[Ann Lee] three", "[Bo] four"], "ABAB"),
        (["李明：one", "李明：two", "王芳：three", "王芳：four"], "李李王王"),
        (["ANN: one", "two", "three", "BO: four"], "A  B"),
        (["OK: one", "two", "three", "four"], None),
        (["OK: one", "OK: two", "three", "NASA: four"], None),
        (["he said: one", "and then: two", "I think: three", "four"], None),
    ],
)
def test_names_that_open_a_files_cues_are_its_speakers(folder, read, cues, speakers):
    timed = (f"00:0{n}.000 --> 00:0{n}.900\n{cue}\n\n" for n, cue in enumerate(cues))
    write_text(folder / "talk.vtt", "WEBVTT\n\n" + "".join(timed))
    _, _, texts, names = zip(*read())
    assert list(texts) == (["one", "two", "three", "four"] if speakers else cues)
    assert "".join(name[:1] or " " for name in names) == (speakers or "    ")


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ([[0, 1], [1, 0]], [1, 0]),
        ([[1, 0.005], [0.1, 0.05]], [0, 1]),  # A quiet line, with crosstalk on both.
        ([[1, 0.8], [0.7, 1]], [None, None]),
        ([[1, 0], [0.1, 0]], [None, None]),
    ],
)
def test_a_tier_gets_its_speakers_own_channel(folder, open_data, gains, expected):
    rng, turns = np.random.default_rng(0), {"Ann": [(1, 4, "so")], "Bo": [(3.5, 7, "yes")]}
    samples = rng.normal(0, 1e-4, (80000, 2))
    for ((start, end, _),), own in zip(turns.values(), gains):
        span = samples[round(8000 * start) : 8000 * end]
        span += rng.normal(0, 0.1, (len(span), 1)) * own
    soundfile.write(folder / "talk.wav", samples, 8000)
    write_grid(folder / "talk.TextGrid", turns)
    assert [row.audio.channel for row in open_data(folder).splits.usable("*")] == expected
