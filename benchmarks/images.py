"""Time `solve` on image-sized unknowns beside its peers, and check both against references.

python -m benchmarks.images [--match PATTERN] [--skip PATTERN]

A peer runs once, as it takes minutes. Its time is scaled to the draws that meet the same `tol`.
"""

import argparse
import re
import sys
import time
from functools import partial

import jax
import numpy as np

import posterax as pax
from benchmarks import harness, image_peers, image_references
from benchmarks.image_peers import Estimate
from posterax.utils.pytree import ravel_tree

TIMEOUT = 3600  # seconds, for one contender
MAX_Z_SCORE = 5.5  # over as many as 65,536 outputs
MAX_STD_ERROR = 0.02  # relative, on average over the outputs
LINEAR_PEERS = {"JAX CG": image_peers.run_jax_cg, "CUQIpy LinearRTO": image_peers.run_cuqipy}
NUTS_PEERS = {
    "NumPyro NUTS": partial(image_peers.run_nuts, image_peers.build_numpyro_nuts, False),
    "BlackJAX NUTS": partial(image_peers.run_nuts, image_peers.build_blackjax_nuts, False),
}
DENSE_NUTS_PEERS = {
    "NumPyro NUTS, dense": partial(image_peers.run_nuts, image_peers.build_numpyro_nuts, True)
}


def build_deblurring(size, prior_name="periodic"):
    shape, priors = (size, size), pax.priors
    prior = {
        "periodic": lambda: None,
        "free": lambda: priors.Matern(shape, 0.2, 0.4, smoothness=0.5),
        "Besov": lambda: priors.Besov(shape, 2.5, 0.2),
        "total variation": lambda: priors.TotalVariationField(
            priors.Normal(0.5, 1, size=shape), 20.0
        ),
    }[prior_name]()
    noise_type = pax.noise.Gaussian if prior_name in ("periodic", "free") else pax.noise.Laplace
    noise = noise_type(image_references.NOISE_SCALE)
    return pax.examples.deblurring(size, key=jax.random.key(0), prior=prior, noise=noise)


def run_posterax(problem, y, call_count=2, **options):
    durations = []
    for seed in range(call_count):
        start_time = time.perf_counter()
        post = pax.solve(problem, y, key=jax.random.key(seed), progress=False, **options)
        moments = [np.asarray(ravel_tree(part)) for part in (post.mean, post.std, post.mcse)]
        durations.append(time.perf_counter() - start_time)
    note = f"{post.method}, first call {durations[0]:.1f} s, {post.num_draws:,} evaluations"
    evidence = float(post.log_evidence), float(post.log_evidence_se)
    return Estimate(durations[-1], *moments, *evidence, note)


def run_reference(solve_exactly, problem, y):
    mean, std, log_evidence = solve_exactly(problem, y)
    return Estimate(np.nan, np.ravel(mean), np.ravel(std), 0.0, log_evidence, 0.0)


def generate_cases():
    """Yield each case's name, its builder, and its contenders. The first is the one under test."""
    posterax, once = {"posterax": run_posterax}, {"posterax": partial(run_posterax, call_count=1)}
    fourier = {"Fourier": partial(run_reference, image_references.solve_deblurring)}
    quadrature = {"quadrature": partial(run_reference, image_references.solve_hierarchical)}
    yield "linear, 256", partial(build_deblurring, 256), posterax | fourier | LINEAR_PEERS
    yield "linear, 1024", partial(build_deblurring, 1024), once | fourier
    yield (
        "linear, free boundary, 72",
        partial(build_deblurring, 72, "free"),
        posterax | LINEAR_PEERS,
    )
    yield (
        "tomography, 48",
        partial(pax.examples.tomography, 48, key=np.zeros(2, np.uint32)),
        {"posterax": partial(run_posterax, method="cg"), "dense": once["posterax"]},
    )
    yield (
        "hierarchical, 64",
        partial(image_references.build_hierarchical, 64),
        posterax | quadrature | NUTS_PEERS | DENSE_NUTS_PEERS,
    )
    for size in 32, 64, 128:
        for name in "total variation", "Besov":
            contenders = posterax | NUTS_PEERS if size < 128 else once
            yield f"{name}, {size}", partial(build_deblurring, size, name), contenders


def measure_contender(build, run):
    return run(*build()), harness.get_peak_memory_bytes() / 1e9


def compare_estimates(actual, expected):
    """Return a description of their differences, and whether they agree."""
    z_scores = abs(actual.mean - expected.mean) / np.hypot(actual.mcse, expected.mcse)
    std_ratio = np.mean(actual.std / expected.std)
    evidence_z_score = abs(actual.log_evidence - expected.log_evidence) / np.hypot(
        actual.log_evidence_se, expected.log_evidence_se
    )
    is_close = not z_scores.max() > MAX_Z_SCORE and abs(std_ratio - 1) < MAX_STD_ERROR
    return (
        f"z-scores of rms {np.sqrt(np.mean(z_scores**2)):.2f} and at most {z_scores.max():.2f}, "
        f"std ratio {std_ratio:.3f}, evidence z-score {evidence_z_score:.2f}"
    ), is_close and not evidence_z_score > MAX_Z_SCORE


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.images", description=__doc__)
    parser.add_argument("--match", default="", help="run the cases whose names match this pattern")
    parser.add_argument("--skip", default="^$", help="omit the peers whose names match it")
    options, has_disagreement = parser.parse_args(), False
    for title, build, contenders in generate_cases():
        if not re.search(options.match, title):
            continue
        print(title, flush=True)
        actual = None
        for name, run in contenders.items():
            if re.search(options.skip, name):
                continue
            estimate, peak_gb = harness.run_in_subprocess(measure_contender, (build, run), TIMEOUT)
            print(f"  {name:<20}{estimate.seconds:8.2f} s {peak_gb:5.2f} GB  {estimate.note}")
            if actual is None:
                actual = estimate
                print(f"    log evidence {actual.log_evidence:.2f} +- {actual.log_evidence_se:.2g}")
                continue
            text, is_close = compare_estimates(actual, estimate)
            has_disagreement |= not is_close
            speedup = estimate.seconds / actual.seconds
            print(f"    speed-up {speedup:.1f}; {text}{'' if is_close else '  DISAGREES'}")
            sys.stdout.flush()
    return has_disagreement


if __name__ == "__main__":
    sys.exit(main())
