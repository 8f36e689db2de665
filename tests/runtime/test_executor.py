"""Executors: state per partition and task, and adaptive update sizes."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from posterax.rng.counter import DrawIndex
from posterax.runtime.executor import ThreadExecutor, select_executor


def add_scaled(scale, total, value):
    return total + scale * value, total


@pytest.mark.parametrize("wrap", [lambda run: run, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("has_mesh", [False, True])
def test_each_partition_and_task_keeps_its_own_state(wrap, has_mesh):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "partitions") if has_mesh else None
    scales, values = np.array([1.0, 10, 100]), np.arange(1.0, 2 if has_mesh else 3)

    def run(inputs):
        executor, tasks = select_executor(inputs, mesh), list(jnp.asarray(scales, float))
        executor.init(add_scaled, tasks, [[jnp.zeros(())] * 3] * len(inputs))
        executor.update(inputs)
        return executor.update(inputs), executor.get_states()

    outputs, states = wrap(run)(list(jnp.asarray(values, float)))
    np.testing.assert_array_equal(outputs, np.outer(values, scales))
    np.testing.assert_array_equal(states, 2 * np.outer(values, scales))


def test_ranges_cover_the_length_and_shrink_for_slow_updates(monkeypatch):
    clock, sizes = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    for steps in ThreadExecutor(None).split_range(1003, 4, 400):
        assert steps.start == sum(sizes)
        sizes.append(len(steps))
        clock[0] += len(steps) * (1e-6 if len(sizes) == 1 else 0.2 / 202)
    assert sizes == [4, 400, 200, 200, 199]


@pytest.mark.parametrize(
    ("start", "stop", "expected"), [(-3, 4, 7), (5, 2**32 + 5, 100), (9, 9, 0)]
)
def test_draw_count_borrows_across_32_bits(start, stop, expected):
    first, last = (jax.tree.map(jnp.asarray, DrawIndex.from_int(2**32 + n)) for n in (start, stop))
    assert first.count_until(last, 100) == expected
