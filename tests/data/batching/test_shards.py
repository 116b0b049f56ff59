"""Batches from a corpus whose shards are smaller than a batch."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from asr.data.batching.plan import plan_epoch
from asr.runs import checkpoints
from tests.helpers import read_rows


@pytest.mark.parametrize("seed", range(6))
def test_batches_are_full_and_come_from_few_shards_with_little_padding(seed):
    rng = np.random.default_rng(seed)
    seconds, size, per_shard = rng.uniform(8, 16, 5000), [64, 200, 16][seed % 3], 40
    shards = 1 + np.arange(len(seconds)) // per_shard
    limits = (size, None) if seed % 2 else (None, 12.0 * size)
    plan = plan_epoch(seconds, *limits, seed, 0, shards)
    batches = [plan[number] for number in range(len(plan))]
    assert sorted(np.concatenate(batches)) == list(range(len(seconds)))
    assert len(plan) <= 1.15 * len(plan_epoch(seconds, *limits, seed, 0))
    assert sum(len(batch) * seconds[batch].max() for batch in batches) < 1.15 * seconds.sum()
    assert max(len(set(shards[batch])) for batch in batches) <= 2 * (4 * size / per_shard + 2)
    moved = plan_epoch(seconds, *limits, seed, 0, shards * 7919 % 1009)
    assert moved.order.tolist() == plan.order.tolist()


@pytest.fixture
def row_groups(project, corpus):
    """The overrides for the corpus as Parquet, in row groups of two."""
    for split in ("train", "validation"):
        rows = [
            {
                "audio": {"bytes": (corpus / row["audio"]).read_bytes()},
                "text": row["text"],
                "id": row["audio"],
            }
            for row in read_rows(corpus / f"{split}.json")
        ]
        pq.write_table(pa.Table.from_pylist(rows), project.folder / f"{split}.parquet", 2)
    return ["data.dataset=parquet", f"data.data_path={project.folder}", "optim.batch_size=6"]


def test_small_row_groups_do_not_cap_the_batch(project, row_groups):
    project.train(*row_groups)
    assert [epoch["updates"] for epoch in project.epochs()] == [3, 6]


def test_a_run_from_before_that_keeps_its_batches_until_told_otherwise(project, row_groups):
    earlier = ["data.fill_batches=false", "data.duration_cuts=false", "optim.tf32=false"]
    project.train(*row_groups, *earlier, run="unbroken")
    project.train(*row_groups, *earlier, "optim.max_steps=4")

    def without_later_keys(config):
        del config["data"]["fill_batches"], config["data"]["duration_cuts"], config["optim"]["tf32"]
        return config

    path, newest = project.folder / "run/config.json", project.checkpoints()[-1]
    path.write_text(
        json.dumps(without_later_keys(json.loads(path.read_text(encoding="utf-8")))),
        encoding="utf-8",
    )
    state = torch.load(newest / "state.pt")
    without_later_keys(state["config"])
    newest.rename(project.folder / "replaced")
    checkpoints.publish(newest.parent, state)

    output = project.train(*row_groups, "--restore")
    assert "data.fill_batches=true fills them" in output and "starts again" not in output
    assert (
        "fill_batches:" not in output
        and not json.loads(path.read_text(encoding="utf-8"))["optim"]["tf32"]
    )
    project.assert_same_weights("run", "unbroken")
    project.train(*row_groups, "--restore", "optim.epochs=3", "data.fill_batches=true")
    assert [epoch["updates"] for epoch in project.epochs()] == [9, 18, 21]


def test_a_damaged_saved_config_does_not_stop_a_restore(project):
    project.train("optim.epochs=1")
    (project.folder / "run/config.json").write_text('{"data": [', encoding="utf-8")
    assert "Epoch 2 complete" in project.train("--restore")
