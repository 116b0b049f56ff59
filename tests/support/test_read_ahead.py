import random
import time

import pytest

from asr.support.parallel import read_ahead


@pytest.mark.parametrize("seed", range(8))
def test_items_come_in_order_and_few_wait(seed):
    rng, made, threads = random.Random(seed), [], 1 + seed % 4
    counts = [rng.choice([0, 1, 1, 3, 60]) for _ in range(40)]

    def items(number, count):
        for item in range(count):
            made.append(None)
            yield number, item

    tasks = ((items(number, count), 1) for number, count in enumerate(counts))
    taken = []
    for item in read_ahead(tasks, lambda _: 1, 10, threads):
        taken.append(item)
        time.sleep(0.002 * (rng.random() < 0.05))
        assert len(made) - len(taken) <= 2 * 10 + threads + 1
    assert taken == [(number, item) for number, count in enumerate(counts) for item in range(count)]


def test_an_error_is_raised_in_its_turn():
    def items(fails):
        yield 1
        if fails:
            raise ValueError("damaged")

    results = read_ahead([(items(False), 1), (items(True), 1)], lambda _: 1, 10, 2)
    assert [next(results), next(results)] == [1, 1]
    with pytest.raises(ValueError, match="damaged"):
        next(results)
