"""Time joint data relative to the same problem with concatenated data. The target is 1.2."""

import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

import posterax as pax

MAX_RATIO = 1.2
ROUND_COUNT = 9
DIM, PART_SIZES = 4, {"gravity": 8, "seismic": 24}
SCALES = {"gravity": 0.5, "seismic": 1.0}
TABLE_ROW_COUNT, OBSERVATION_COUNT = 200_000, 1000


def concatenate(parts, xp=np):
    return xp.concatenate([parts[key] for key in PART_SIZES], axis=-1)


def build_calls():
    """Return, for each method, its call on the joint data and its call on the concatenated data."""
    rng, key, prior = np.random.default_rng(0), jax.random.key(0), pax.priors.Normal(size=DIM)
    matrices = {name: rng.normal(size=(DIM, size)) / 2 for name, size in PART_SIZES.items()}
    scale = concatenate({name: np.full(size, SCALES[name]) for name, size in PART_SIZES.items()})

    def compute_signals(x):
        return {name: jnp.tanh(x @ matrix) for name, matrix in matrices.items()}

    joint = pax.Problem(
        prior,
        compute_signals,
        {name: pax.noise.Gaussian(value) for name, value in SCALES.items()},
    )
    flat = pax.Problem(
        prior, lambda x: concatenate(compute_signals(x), jnp), pax.noise.Gaussian(scale)
    )
    signals, xs = jax.device_get(joint.tabulate(key, TABLE_ROW_COUNT))
    ys = jax.device_get(jax.vmap(joint.simulate)(jax.random.split(key, OBSERVATION_COUNT))[1])
    y = {name: part[0] for name, part in ys.items()}

    def build_problem_calls(problem, signals, ys, y):
        return {
            "solve": lambda: pax.solve(problem, y, key=key),
            "importance": lambda: pax.importance(problem, y, key=key, num_draws=10**6),
            "weigh": lambda: pax.weigh(signals, xs, problem.noise, ys, min_ess=0),
            "weigh, one row": lambda: pax.weigh(signals, xs, problem.noise, y),
        }

    joint_calls = build_problem_calls(joint, signals, ys, y)
    flat_calls = build_problem_calls(flat, *map(concatenate, (signals, ys, y)))
    return {name: (joint_calls[name], flat_calls[name]) for name in joint_calls}


def time_call(call):
    start_time = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start_time


def main():
    print(f"{'method':<16}{'joint':>10}{'concatenated':>14}{'ratio':>8}")
    for name, calls in build_calls().items():
        rounds = [list(map(time_call, calls)) for _ in range(1 + ROUND_COUNT)]
        joint, flat = map(statistics.median, zip(*rounds[1:], strict=True))  # the first compiles
        note = "" if joint <= MAX_RATIO * flat else f"  above {MAX_RATIO}"
        print(f"{name:<16}{1e3 * joint:>7.1f} ms{1e3 * flat:>11.1f} ms{joint / flat:>8.2f}{note}")


if __name__ == "__main__":
    main()
