import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import soundfile

from asr.data import audio
from asr.data.dataset import Data
from asr.data.epochs import plan_updates
from asr.runs.run import load_config
from tests.helpers import read_json, read_rows


@pytest.fixture
def shards(project):
    project.call(
        "pack", "--config", project.config, "--output", project.folder / "shards", "--shard_size", 9
    )
    return project.folder / "shards"


def test_shards_hold_the_corpus_exactly_and_a_batch_takes_one_stretch_of_each(project, shards):
    config = load_config(project.config, ["data.dataset=auto", f"data.data_path={shards}"])
    packed, source = Data(config.data, 0), Path(read_json(project.config)["data"]["data_path"])
    for split in ("train", "validation", "test"):
        found = {f"{utterance.id}.wav": utterance for utterance in packed.splits.usable(split)}
        for row in read_rows(source / f"{split}.json"):
            twin, samples = found.pop(row["audio"]), soundfile.read(source / row["audio"])[0]
            assert twin.text == row["text"]
            np.testing.assert_array_equal(audio.load(twin.audio, 16000), samples)
        assert not found
    plan, corpus = plan_updates(packed, config, 0).plan, packed.splits.usable("train")
    for batch in map(plan.__getitem__, range(len(plan))):
        for shard in {corpus[i].audio.source for i in batch}:
            stretch = [i for i in batch if corpus[i].audio.source == shard]
            assert np.ptp(stretch) <= len(stretch) + 1


def test_webdatasets_own_reader_opens_them(shards, corpus):
    webdataset = pytest.importorskip("webdataset")
    samples = list(webdataset.WebDataset(str(shards / "test-000000.tar"), shardshuffle=False))
    assert len(samples) == 4
    for sample in samples:
        original = soundfile.read(corpus / f"{json.loads(sample['json'])['id']}.wav")[0]
        np.testing.assert_array_equal(soundfile.read(io.BytesIO(sample["flac"]))[0], original)


def test_shards_train_alike_on_any_ranks_and_across_a_restore(project, shards):
    settings = ["data.dataset=webdataset", f"data.data_path={shards}", "model.dropout=0"]
    settings += ["checkpoint.every_steps=2", "checkpoint.keep=99"]
    project.train(*settings)
    project.rewind("run", "again", step=2)
    project.train(*settings, "--restore", run="again", ranks=2)
    project.assert_same_weights("run", "again", 1e-4)
    assert [epoch["train"]["utterances"] for epoch in project.epochs("again")] == [17, 17]


def test_a_shard_cut_between_two_members_is_noticed_and_none_is_overwritten(project, shards):
    assert "not an empty folder" in project.call(
        "pack", "--config", project.config, "--output", shards, status=2
    )
    path = shards / "train-000001.tar"
    with tarfile.open(path) as archive:
        path.write_bytes(path.read_bytes()[: archive.getmembers()[6].offset])
    assert "train-000001.tar is missing or lacks" in project.train(
        "data.dataset=auto", f"data.data_path={shards}", status=2
    )
