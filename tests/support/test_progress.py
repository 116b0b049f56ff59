import itertools

from asr.support import progress


def test_the_time_left_is_right_for_items_that_come_in_bursts(monkeypatch):
    now, lines = [0.0], []
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(progress.log, "info", lines.append)

    def burst():
        now[0] += 40
        yield from range(40)

    items = itertools.chain(burst(), burst(), burst())
    assert len(list(progress.with_progress(items, "Scoring", 120))) == 120
    assert lines == [
        "Scoring: 1 so far.",
        "Scoring: 41 of 120, 0:01:19 left.",
        "Scoring: 81 of 120, 0:00:39 left.",
    ]
