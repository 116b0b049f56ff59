"""The commands of docs/first_model.md, as they stand there, on a tiny Whisper."""

import shlex
import shutil

import pytest

from tests.helpers import code_blocks, read_rows, save_whisper, write_text


@pytest.mark.slow
def test_the_guide_leads_from_recordings_to_transcripts(project, corpus, monkeypatch):
    monkeypatch.chdir(project.folder)
    speaker = project.folder / "recordings/speaker1"
    speaker.mkdir(parents=True)
    rows = read_rows(corpus / "train.json")
    for row in rows:
        shutil.copy(corpus / row["audio"], speaker)
        write_text((speaker / row["audio"]).with_suffix(".txt"), row["text"])
    # A folder of that name comes before the hub's model.
    save_whisper(project.folder / "openai/whisper-small")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(project.folder / "hub"))
    script = "".join(code_blocks("first_model.md", "sh"))
    config = script.partition("<<'END'\n")[2].partition("END\n")[0]
    write_text(project.folder / "mine.yaml", config)

    outputs = {}
    for line in script.splitlines():
        if line.startswith("python -m asr."):
            command, *words = shlex.split(line.removeprefix("python -m asr."))
            words += ["--override", "optim.epochs=1"] * (command == "adapt")
            outputs[command] = project.call(command, *words)

    assert list(outputs) == ["adapt", "transcribe", "evaluate", "report", "check", "train"]
    assert "What would help most" in outputs["adapt"]
    first, *_, last = project.epochs("runs/by-hand")
    assert last["train"]["loss"] < 0.8 * first["train"]["loss"]
    assert "CER" in outputs["evaluate"]
    assert "mine" in (project.folder / "mine.html").read_text(encoding="utf-8")
    assert all(row["audio"] in outputs["transcribe"] for row in rows)
