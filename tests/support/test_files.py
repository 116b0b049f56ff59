import gzip

import pytest

from asr.support import files
from asr.support.errors import InputError


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_lines_read_alike_however_they_were_saved(tmp_path, encoding, ending, pack):
    (tmp_path / "a.txt").write_bytes(
        pack(ending.join(["first line", " ", "é x", "last"]).encode(encoding))
    )
    assert list(files.read_lines(tmp_path / "a.txt")) == [
        (1, "first line"),
        (3, "é x"),
        (4, "last"),
    ]


def test_lines_that_cross_chunks_stay_whole(tmp_path):
    lines = [f"{number}\u2028é" * 5000 for number in range(200)]
    (tmp_path / "a").write_text("\r\n".join(lines), newline="", encoding="utf-8")
    assert list(files.read_lines(tmp_path / "a")) == list(enumerate(lines, 1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "ok\ncafé".encode("cp1252"), "line 2: the byte 0xE9 is not UTF-8"),
        (lambda: gzip.compress(b"some text\n" * 99)[:-9], "cut short"),
        (lambda: b"ok\n" + b"x" * (files.MAX_LINE_CHARACTERS + 1), "line 2: longer than the limit"),
        (lambda: gzip.compress((b" " * 2**20 + b"\n") * 16) * 500, "unpacks to over 500 times"),
    ],
)
def test_unreadable_text_is_refused_with_its_cause(tmp_path, make, message):
    (tmp_path / "a").write_bytes(make())
    with pytest.raises(InputError, match=message):
        list(files.read_lines(tmp_path / "a"))
