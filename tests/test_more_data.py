"""The commands of docs/more_data.md, as they stand there, on tones."""

import json
import shlex
import shutil

import pytest
import soundfile

from tests.helpers import (
    code_blocks,
    read_json,
    read_rows,
    texts_and_samples,
    with_pauses,
    write_rows,
    write_text,
)


@pytest.mark.slow
def test_the_guide_leads_from_long_recordings_to_a_run_on_them(project, learned, monkeypatch):
    home = project.folder
    monkeypatch.chdir(home)
    corpus, run = (
        shutil.copytree(learned[1], home / "own"),
        shutil.copytree(learned[0], home / "runs/mine"),
    )
    rows = read_rows(corpus / "train.json")
    write_rows(corpus / "train.json", [rows[0] | {"text": "cab " * 40}, *rows[1:]])
    config = read_json(run / "config.json")
    config["data"]["data_path"], config["optim"]["epochs"] = str(corpus), 1
    config["optim"]["learning_rate"] = 1e-4
    for path in (run / "config.json", home / "mine.yaml"):
        write_text(path, json.dumps(config))
    texts, clips = texts_and_samples(corpus)
    write_text(home / "scripted/lecture.txt", ". ".join(texts[1:6]).upper())
    (home / "untranscribed").mkdir()
    for name, own in [("scripted/lecture.wav", clips[:6]), ("untranscribed/radio.flac", clips[6:])]:
        soundfile.write(home / name, with_pauses(own, 0)[0], 16000)

    outputs = {}
    for line in "".join(code_blocks("more_data.md", "sh")).replace("\\\n", "").splitlines():
        command, *words = shlex.split(line.removeprefix("python -m asr."))
        outputs[command] = project.call(command, *words)

    assert list(outputs) == ["segment", "lm", "evaluate", "label", "audit", "train", "compare"]
    made = [read_rows(home / f"corpus/{name}.json") for name in ("scripted", "labelled")]
    assert [" ".join(row["text"] for row in own) for own in made] == [
        " ".join(texts[1:6]),
        " ".join(texts[6:]),
    ]
    assert "leaves out 1 utterances" in outputs["train"]
    (epoch,) = project.epochs("runs/more")
    assert epoch["train"]["utterances"] == 2 * 47 + 2 * len(made[0]) + len(made[1])
