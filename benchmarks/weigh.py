"""Benchmark `weigh` against fused attention, plain JAX, `torch.cdist`, KeOps and typhon.

Each implementation takes its library's float32 arrays and returns the mean and std of the values.
Baselines that materialize all pairs process the observations in chunks.
"""

import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import posterax as pax
from benchmarks.harness import POSTERAX, Case

DEFAULT_OUTPUTS = 4
TOLERANCE = 0.05  # in posterior sds; the baselines' expanded squares are no more accurate
NOISES = {
    "gaussian": pax.noise.Gaussian,
    "laplace": pax.noise.Laplace,
    "sub-gaussian": partial(pax.noise.SubGaussian, 1.5),
}


def get_sizes(sizes):
    """Return the counts of rows, channels, observations and outputs. The last is optional."""
    return (*sizes, DEFAULT_OUTPUTS)[:4]


def simulate_survey(sizes, sharp):
    """Simulate a nonlinear table and data. Unless `sharp`, no tile has negligible weight."""
    rows, channels, observations, outputs = get_sizes(sizes)
    rng = np.random.default_rng(0)
    values = rng.standard_normal((rows, outputs), np.float32)
    mixing = rng.standard_normal((outputs, channels), np.float32) / np.float32(outputs**0.5)
    mixing[2:] *= not sharp  # a table can resolve only a few parameters finely
    signals = np.tanh(values @ mixing)
    scale = np.float32(channels**0.5 * (0.005 if sharp else 0.15))
    true_signals = np.tanh(rng.uniform(-1.5, 1.5, (observations, outputs)) @ mixing)
    return (
        signals,
        values,
        scale,
        np.float32(true_signals + scale * rng.normal(size=true_signals.shape)),
    )


def build_posterax(
    noise, sizes, sharp, has_missing=False, wrap=lambda run: run, to_array=jnp.asarray
):
    signals, values, scale, ys = simulate_survey(sizes, sharp)
    if has_missing:
        rng = np.random.default_rng(1)
        scale = scale * rng.uniform(1, 1.5, ys.shape)
        ys[rng.uniform(size=ys.shape) < 0.1] = np.nan
    arguments = to_array(signals), to_array(values), NOISES[noise](scale), to_array(ys)
    run = wrap(partial(pax.weigh, progress=False, min_ess=0))

    def run_timed(seed):
        post = run(*arguments)
        return {"mean": post.mean, "std": post.std}

    return run_timed


def build_posterax_gaussian(noise, sizes, sharp):
    return build_posterax("gaussian", sizes, sharp)


def _to_mean_and_std(averages):
    mean, square = np.split(np.asarray(averages), 2, axis=1)
    return {"mean": mean, "std": np.sqrt(np.maximum(square - mean**2, 0))}


def _to_torch(arrays):
    """Convert `arrays` to tensors on the device type that JAX uses."""
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    return [torch.as_tensor(array, device=device) for array in arrays]


def get_pairs_per_chunk():
    return 2**24 if jax.default_backend() == "cpu" else 2**29


def build_plain_jax(noise, sizes, sharp):
    @jax.jit
    def run(signals, values, scale, ys):
        moment_values, half_square_norms = (
            jnp.hstack([values, values**2]),
            jnp.sum(signals**2, axis=1) / 2,
        )

        def compute_moments(y):
            if noise == "gaussian":
                return jax.nn.softmax((signals @ y - half_square_norms) / scale**2) @ moment_values
            return jax.nn.softmax(-abs(signals - y).sum(axis=1) / scale) @ moment_values

        width = signals.size if noise == "laplace" else len(signals)
        with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
            return jax.lax.map(
                compute_moments, ys, batch_size=max(1, 4 * get_pairs_per_chunk() // width)
            )

    arguments = jax.device_put(simulate_survey(sizes, sharp))
    return lambda seed: _to_mean_and_std(run(*arguments))


def build_attention(noise, sizes, sharp):
    import torch
    from torch.nn.functional import pad, scaled_dot_product_attention

    signals, values, scale, ys = _to_torch(simulate_survey(sizes, sharp))
    # The fused kernel requires one width for queries, keys and values.
    width = max(signals.shape[1], 2 * values.shape[1])

    def to_attention_head(array):
        return (pad(array, (0, width - array.shape[1])) if array.shape[1] < width else array)[
            None, None
        ]

    def run_timed(seed):
        bias = torch.linalg.vector_norm(signals, dim=1) ** 2 / (-2 * scale**2)
        operands = map(to_attention_head, (ys, signals, torch.hstack([values, values**2])))
        result = scaled_dot_product_attention(*operands, bias[None], scale=float(scale**-2))
        return _to_mean_and_std(result[0, 0, :, : 2 * values.shape[1]].cpu())

    return run_timed


def build_cdist(noise, sizes, sharp):
    import torch

    signals, values, scale, ys = _to_torch(simulate_survey(sizes, sharp))

    def run_timed(seed):
        moment_values = torch.hstack([values, values**2])
        chunks = ys.split(max(1, get_pairs_per_chunk() // 4 // len(signals)))
        weights = (torch.softmax(torch.cdist(y, signals, p=1) / -scale, dim=1) for y in chunks)
        return _to_mean_and_std(torch.vstack([chunk @ moment_values for chunk in weights]).cpu())

    return run_timed


def build_keops(noise, sizes, sharp):
    from pykeops.numpy import LazyTensor

    signals, values, scale, ys = simulate_survey(sizes, sharp)

    def run_timed(seed):
        residuals = LazyTensor(ys[:, None]) - LazyTensor(signals[None])
        if noise == "gaussian":
            log_weights = (residuals**2).sum(-1) * float(-0.5 / scale**2)
        else:
            log_weights = residuals.abs().sum(-1) * float(-1 / scale)
        moment_values = LazyTensor(np.hstack([values, values**2])[None])
        return _to_mean_and_std(log_weights.sumsoftmaxweight(moment_values, axis=1))

    return run_timed


def build_typhon(noise, sizes, sharp):
    from typhon.retrieval.bmci import BMCI

    signals, values, scale, ys = simulate_survey(sizes, sharp)
    cov = scale**2 * np.eye(signals.shape[1])

    def run_timed(seed):
        columns = [BMCI(signals, column, cov).predict(ys) for column in values.T]
        return dict(zip(("mean", "std"), np.transpose(columns, (1, 2, 0)), strict=True))

    return run_timed


def compute_discrepancy(actual, expected):
    """Return the maximum difference of means and stds, in units of `TOLERANCE`."""
    return (
        max(np.max(abs(actual[name] - expected[name]) / actual["std"]) for name in actual)
        / TOLERANCE
    )


def measure_matmul_flops():
    """Return the FLOP/s of a large float32 matrix product."""
    matrix, durations = jnp.ones((4096, 4096)), []
    for _ in range(4):
        start_time = time.perf_counter()
        jnp.matmul(matrix, matrix, precision="highest").block_until_ready()
        durations.append(time.perf_counter() - start_time)
    return 2 * 4096**3 / min(durations)


def count_flops(sizes):
    rows, channels, observations, outputs = get_sizes(sizes)
    return 2 * rows * observations * (channels + 2 * (1 + 2 * outputs))


def compute_throughput(sizes, uses_matmul, seconds):
    rows, _, observations, _ = get_sizes(sizes)
    metrics = {"billion pairs per second": rows * observations / seconds / 1e9}
    if uses_matmul:
        metrics["fraction of matmul throughput"] = (
            count_flops(sizes) / seconds / measure_matmul_flops()
        )
    return metrics


def generate_cases(quick):
    def build_case(
        name,
        baselines,
        noise,
        sizes,
        sharp=False,
        implementation=build_posterax,
        target_speedup=None,
        is_comparable=True,
        **options,
    ):
        title = "weigh, {}: {:,} rows, {} channels, {:,} observations, {} outputs"
        title = title.format(name, *get_sizes(sizes))
        return Case(
            title,
            {"noise": noise, "sizes": sizes, "sharp": sharp},
            {POSTERAX: implementation} | baselines,
            compute_discrepancy if is_comparable else lambda actual, expected: 0,
            target_speedup=None if quick else target_speedup,
            round_count=1 if quick else 3,
            compute_metrics=partial(
                compute_throughput, sizes, noise == "gaussian" and is_comparable and not sharp
            ),
            **options,
        )

    gaussian = {"attention": build_attention, "plain JAX": build_plain_jax}
    laplace = {"cdist": build_cdist, "plain JAX": build_plain_jax, "KeOps": build_keops}
    many_observations = [
        (10**5, 8, 10**4),
        (123_457, 24, 4099),
        (10**6, 61, 1000),
        (10**5, 256, 2000),
    ]
    few_observations = [(10**7, 8, 1), (10**6, 256, 1), (10**6, 24, 10), (10**7, 16, 100)]
    if quick:
        many_observations, few_observations = [(5003, 8, 70)], []
    for sizes in many_observations + few_observations + ([] if quick else [(10**5, 24, 10**5)]):
        yield build_case("gaussian", gaussian, "gaussian", sizes, target_speedup=2)
    for sizes in many_observations[:3]:
        yield build_case(
            "gaussian, sharp", gaussian, "gaussian", sizes, sharp=not quick, target_speedup=2
        )
    others = {"KeOps": build_keops, "typhon": build_typhon}
    yield build_case(
        "gaussian, others", others, "gaussian", many_observations[0] if quick else (10**5, 24, 300)
    )
    for rows, channels, observations in many_observations + few_observations[1:3]:
        sizes = rows, channels, min(observations, 2**29 // rows)  # the baselines are slow
        yield build_case("laplace", laplace, "laplace", sizes, target_speedup=15)
    if not quick:  # more outputs, with targets for a CPU with only AVX2
        sizes, jitted = (
            (300_000, 24, 1000, 6),
            {"posterax under jit": partial(build_posterax, wrap=jax.jit)},
        )
        yield build_case(
            "gaussian",
            gaussian | jitted,
            "gaussian",
            sizes,
            target_speedup=1.5,
            excluded_from_target=(*jitted,),
        )
        yield build_case("laplace", laplace, "laplace", sizes, target_speedup=8)
    gaussian_baseline = {"posterax, Gaussian": build_posterax_gaussian}
    for sizes in many_observations:
        yield build_case(
            "sub-gaussian",
            gaussian_baseline,
            "sub-gaussian",
            sizes,
            target_speedup=0.4,
            is_comparable=False,
        )
        build_with_missing = partial(build_posterax, has_missing=True)
        yield build_case(
            "per-row scales, missing values",
            gaussian_baseline,
            "gaussian",
            sizes,
            implementation=build_with_missing,
            target_speedup=0.4,
            is_comparable=False,
        )
    call_variants = {
        "posterax, NumPy": partial(build_posterax, to_array=np.asarray),
        "posterax, under jit": partial(build_posterax, wrap=jax.jit),
    }
    for sizes in many_observations[1:2] + few_observations[2:3]:
        yield build_case("call variants", call_variants, "gaussian", sizes)
