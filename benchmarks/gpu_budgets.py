"""Compile the kernels for GPUs, with no GPU, and check their memory traffic and launches.

A kernel that spills registers fails to compile.

python -m benchmarks.gpu_budgets [--gpu NAME] [--match PATTERN] [--verbose] [--images]
"""

import argparse
import os
import re
import sys
from functools import partial

# The CUDA plugin only compiles here, so it needs none of NVIDIA's run-time libraries.
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"

import jax

import posterax as pax
from benchmarks import filtering, image_references, images, importance, solve
from benchmarks.gpu_compiler import GPUS, compile_for_gpu
from posterax.inference.inputs import InferenceInputs
from posterax.inference.solver.batch import BatchInputs, Rows, solve_chunk
from posterax.inference.solver.options import create_settings

PRODUCT_BYTES, RADIAL_BYTES = 2, 9  # per pair of a table row and an observation
FILTER_BYTES, FILTER_LAUNCHES = 200, 40  # per particle and step; per step


def get_spec(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def check_weigh(noise, sizes, max_bytes, gpu, is_general=False):
    """Compile a whole `weigh` call, with support for missing values.

    `is_general` adds `log_weights`, and a scale per observation and channel.
    """
    rows, channels, outputs, observations = sizes

    def run(signals, values, ys, scale, log_weights):
        return pax.weigh(signals, values, noise(scale), ys, log_weights=log_weights)

    ys = get_spec(observations, channels)
    extra = (ys, get_spec(rows)) if is_general else (get_spec(), None)
    table = get_spec(rows, channels), get_spec(rows, outputs)
    report = compile_for_gpu(run, *table, ys, *extra, gpu=gpu)
    return report, {"bytes per pair": (report.byte_count / rows / observations, max_bytes)}


def check_importance(size, gpu):
    problem, y, _ = importance.build_example("gaussian", size, size)
    draws, baseline_draws, key = 10**8, 2**22, jax.random.key(0)
    run = partial(pax.importance, num_draws=draws)
    report = compile_for_gpu(
        lambda *inputs: run(*inputs[:2], key=inputs[2]), problem, y, key, gpu=gpu
    )
    baseline = importance.build_plain_jax("gaussian", size, size, baseline_draws)
    baseline_bytes = (
        compile_for_gpu(baseline, jax.numpy.int32(0), gpu=gpu).byte_count / baseline_draws
    )
    return report, {"bytes per draw": (report.byte_count / draws, baseline_bytes)}


def check_filter(gpu):
    """Compile a whole `particle_filter` call, and report its costs per step."""
    steps, particles, model = 1000, 10**6, filtering.build_model(10)

    def run(ys, key):
        return pax.particle_filter(model, ys, key=key, num_particles=particles)

    report = compile_for_gpu(run, get_spec(steps, 10), jax.random.key(0), gpu=gpu)
    return report, {
        "bytes per particle": (report.byte_count / steps / particles, FILTER_BYTES),
        "launches per step": (report.launch_count / steps, FILTER_LAUNCHES),
    }


def check_solve_batch(gpu):
    """Check only that one chunk of rows compiles: its loops have no static trip count.

    Some of its kernels spill registers.
    """
    problem, y = solve.build_example("laplace", 128, 100, 0.02)
    inputs = InferenceInputs.from_arguments(problem, y, None, jax.random.key(0))
    options = {"evidence_tol": "auto", "method": "auto", "keep": 0, "drop_nan": False}
    settings = create_settings(inputs, tol=0.03, budget=10**8, num_particles=1024, **options)
    rows = Rows(jax.ShapeDtypeStruct((64,), "uint32"), get_spec(64, 100), get_spec(64, 100), None)

    def run(batch, rows):
        return solve_chunk(batch, None, rows)[1]

    batch = BatchInputs(inputs, None, settings)
    report = compile_for_gpu(run, batch, rows, gpu=gpu, allow_spills=True)
    return report, count_callbacks(report)


def check_image(build, gpu):
    """Check only that a whole `solve` compiles, with no host callback."""
    problem, y = build()

    def run(y, key):
        return pax.solve(problem, y, key=key)

    report = compile_for_gpu(run, y, jax.random.key(0), gpu=gpu, allow_spills=True)
    return report, count_callbacks(report)


def count_callbacks(report):
    return {"host callbacks": (len(re.findall(r'call_target="\w*callback', report.hlo)), 0)}


IMAGE_CHECKS = {
    "deblurring, 256": partial(check_image, partial(images.build_deblurring, 256)),
    "hierarchical, 64": partial(check_image, partial(image_references.build_hierarchical, 64)),
    **{
        f"{name}, 256": partial(check_image, partial(images.build_deblurring, 256, name))
        for name in ("Besov", "total variation")
    },
}
CHECKS = {
    "weigh, Gaussian, 24 channels, 4 outputs": partial(
        check_weigh, pax.noise.Gaussian, (10**6, 24, 4, 8192), PRODUCT_BYTES
    ),
    "weigh, Laplace, 32 channels, 8 outputs, general": partial(
        check_weigh, pax.noise.Laplace, (123_457, 32, 8, 4099), PRODUCT_BYTES, is_general=True
    ),
    "weigh, sub-Gaussian, 32 channels, 8 outputs": partial(
        check_weigh, partial(pax.noise.SubGaussian, 1.5), (10**6, 32, 8, 4096), RADIAL_BYTES
    ),
    "importance, 16 x 16": partial(check_importance, 16),
    "importance, 128 x 128": partial(check_importance, 128),
    "filter, 10 dimensions": check_filter,
    "solve_batch, 128 x 100": check_solve_batch,
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_budgets", description=__doc__)
    parser.add_argument("--gpu", choices=GPUS, action="append", help="default all")
    parser.add_argument("--match", default="", help="run the checks whose names match this pattern")
    parser.add_argument("--verbose", action="store_true", help="list the costliest kernels")
    parser.add_argument("--images", action="store_true", help="compile image-sized solves instead")
    options, is_exceeded = parser.parse_args(), False
    checks = IMAGE_CHECKS if options.images else CHECKS
    for name in filter(partial(re.search, options.match), checks):
        for gpu in options.gpu or GPUS:
            report, metrics = checks[name](gpu)
            exceeded = [unit for unit, (value, limit) in metrics.items() if not value <= limit]
            texts = [
                f"{value:.4g} {unit} (limit {limit:.4g})"
                for unit, (value, limit) in metrics.items()
            ]
            print(
                f"{name}, {gpu}:",
                ", ".join(texts),
                "EXCEEDED" * bool(exceeded),
                flush=True,
            )
            is_exceeded |= bool(exceeded)
            if options.verbose or exceeded:
                costs = [
                    (k.byte_count * count, count, k.name) for k, count in report.kernels.items()
                ]
                for byte_count, count, kernel in sorted(costs, reverse=True)[:10]:
                    print(f"  {byte_count / report.byte_count:6.1%} in {count} x {kernel}")
    return is_exceeded


if __name__ == "__main__":
    sys.exit(main())
