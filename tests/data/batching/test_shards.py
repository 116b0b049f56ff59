"""Batches from a corpus whose shards are smaller than a batch."""

import bench_loader
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from asr.data.audio.parquet import RowGroups
from asr.data.batching.examples import Copies
from asr.data.batching.plan import plan_epoch, share_out
from asr.data.dataset import Data
from asr.data.epochs import plan_updates
from asr.runs.run import load_config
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


@pytest.mark.parametrize("seed", range(8))
def test_windows_of_row_groups_hold_each_utterance_once_in_full_batches_on_any_ranks(seed):
    rng = np.random.default_rng(seed)
    count, per_group = rng.integers(1, 20_000 if seed % 2 else 200), rng.choice([1, 7, 100, 1000])
    seconds, groups = rng.uniform(8, 16, count), 1 + np.arange(count) // per_group
    groups[rng.random(count) < 0.3 * (seed % 3 == 0)] = 0  # Files, mixed in.
    weights = rng.choice([1.0, 3.0], count) if seed > 5 else np.ones(count)
    copies = Copies.of(weights)
    seconds, groups, limits = seconds[copies.positions], groups[copies.positions], (None, 800.0)

    def plan_of(groups, epoch=0):
        return plan_epoch(seconds, *limits, seed, epoch, groups, None, copies, groups)

    plan, ranks = plan_of(groups), rng.integers(1, 10)
    batches = [plan[number] for number in range(len(plan))]
    assert sorted(np.concatenate(batches)) == list(range(len(seconds)))
    assert all(len(batch) * seconds[batch].max() <= 800 for batch in batches)
    assert len(plan) <= 1.1 * len(plan_epoch(seconds, *limits, seed, 0)) + 2
    assert plan_of(groups * 7919 % 100_003).order.tolist() == plan.order.tolist()
    assert plan_of(groups, epoch=1).order.tolist() != plan.order.tolist()
    for batch in batches:
        shares = [part for (part,) in share_out(batch, seconds, ranks, in_stretches=True)]
        assert sorted(sum(shares, [])) == sorted(batch)  # noqa: RUF017
        assert max(map(len, shares)) - min(map(len, shares)) <= 1


@pytest.mark.parametrize(("ranks", "most"), [(1, 1.05), (3, 1.5), (8, 1.5)])
@pytest.mark.slow
def test_ranks_read_each_row_group_about_once(tmp_path, monkeypatch, ranks, most):
    rng = np.random.default_rng(0)
    # Speakers differ in how long they talk, and a row group holds one of them.
    lengths = (np.repeat(rng.uniform(11, 14, 60), 100) + rng.normal(0, 2, 6000)).clip(2, 17)
    bench_loader.write_parquet(tmp_path, [{"duration": s} for s in lengths], lengths.sum() / 3600)
    monkeypatch.setattr("asr.data.batching.plan._SECONDS_A_WINDOW", 3600)
    config = load_config(
        "librispeech/conformer_ctc", bench_loader.overrides_for(tmp_path, "parquet", 4800)
    )
    reads, padding = bench_loader.parquet_reads(config, ranks)
    assert 1 <= reads <= most and padding < 1.15


def test_a_rank_holds_only_the_row_groups_of_the_window_that_it_is_in(tmp_path, monkeypatch):
    bench_loader.write_parquet(tmp_path, [{"duration": 10}], 10)
    monkeypatch.setattr("asr.data.batching.plan._SECONDS_A_WINDOW", 3600)
    config = load_config(
        "librispeech/conformer_ctc", bench_loader.overrides_for(tmp_path, "parquet", 200)
    )
    updates, kept, held = plan_updates(Data(config.data, 0), config, 0), RowGroups(), []
    for number in range(len(updates)):
        assert all(updates.request(number, kept).contents.values())
        held.append(len(kept._columns))
    assert 3 <= max(held) <= 10 and held[-1] == 0  # Of 36.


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


def test_ranks_and_workers_on_row_groups_train_the_weights_of_one_rank(project, row_groups):
    project.train(*row_groups, run="one")
    project.train(*row_groups, "data.num_workers=2", ranks=2)
    project.assert_same_weights("run", "one", 1e-4)


def test_a_damaged_saved_config_does_not_stop_a_restore(project):
    project.train("optim.epochs=1")
    (project.folder / "run/config.json").write_text('{"data": [', encoding="utf-8")
    assert "Epoch 2 complete" in project.train("--restore")
