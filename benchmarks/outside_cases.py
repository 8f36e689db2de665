"""Validate posterax, with default settings, against real data and published results."""

import argparse
import json
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy import stats

import posterax as pax
from posterax.runtime import platform

sys.path.insert(0, str(Path(__file__).parents[1]))  # so that this file runs as a script
from benchmarks.solve import run_numpyro_nuts

KEY = jax.random.key(0)
MAX_Z_SCORE = 4  # tolerance on an estimate, in standard errors
MAX_SOLVES_PER_EFFECTIVE_DRAW = 1000  # cost limit of the Poisson benchmark
NILE_LOG_EVIDENCE = -641.5856  # Durbin and Koopman (2012)


def read_csv(path):
    return np.genfromtxt(path, delimiter=",", names=True, dtype=None, encoding="utf-8")


def load_borehole(directory, log, scale, **options):
    rows = read_csv(directory / "borehole" / f"{log}.csv")
    return pax.examples.borehole(rows["depth_m"], rows["temperature_C"], scale, **options)


def compute_closed_form(problem, y):
    """Return the mean, sd and log evidence of a borehole problem, in NumPy float64."""
    times = np.cumsum(np.asarray(problem.prior.steps, float))
    prior_cov, matrix = np.minimum.outer(times, times), np.asarray(problem.forward.matrix, float)
    data_cov = matrix @ prior_cov @ matrix.T + np.diag(
        np.asarray(problem.noise.whitening.scale, float) ** 2
    )
    gain = np.linalg.solve(data_cov, matrix @ prior_cov).T
    sd = np.sqrt(np.diag(prior_cov - gain @ matrix @ prior_cov))
    return gain @ y, sd, stats.multivariate_normal(cov=data_cov).logpdf(y)


def compare_with_closed_form(post, example):
    mean, sd, log_evidence = compute_closed_form(*example)
    max_z_score = np.max(abs(post.mean - mean) / post.mcse)
    sd_error = np.max(abs(post.std / sd - 1))
    evidence_error = abs(post.log_evidence - log_evidence)
    passed = (
        max_z_score < MAX_Z_SCORE
        and evidence_error < MAX_Z_SCORE * post.log_evidence_se + 1e-3
        and sd_error < MAX_Z_SCORE / post.ess**0.5
    )
    return passed, (
        f"{post.method}, ESS {post.ess:,.0f}; means within {max_z_score:.1f} mcse, "
        f"sds within {sd_error:.1%}; log evidence {post.log_evidence:.3f} "
        f"+- {post.log_evidence_se:.3f}, exact {log_evidence:.3f}"
    )


def compare_with_posteriordb(post, path):
    """Require each mean within four joint standard errors, and each sd within 10%."""
    z_scores, sd_errors = [], []
    for row in read_csv(path):
        name, _, index = row["name"].rstrip("]").partition("[")
        mean, std, mcse = (
            np.ravel(estimate[name])[int(index or 1) - 1]
            for estimate in (post.mean, post.std, post.mcse)
        )
        z_scores.append(abs(mean - row["mean"]) / np.hypot(mcse, row["mcse_mean"]))
        sd_errors.append(abs(std / row["sd"] - 1))
    return np.max(z_scores) < MAX_Z_SCORE and np.max(sd_errors) < 0.1, (
        f"{post.method}, ESS {post.ess:,.0f}; means within {np.max(z_scores):.1f} standard errors, "
        f"sds within {np.max(sd_errors):.1%}"
    )


def check_au_2_by_importance(directory):
    example = load_borehole(directory, "AU-2", 0.05)
    return compare_with_closed_form(pax.importance(*example, key=KEY), example)


def check_au_2_with_heavy_tails(directory):
    post = pax.importance(*load_borehole(directory, "AU-2", 0.05, alpha=1.5), key=KEY, throw=False)
    return (
        post.reliable,
        f"ESS {post.ess:,.0f}; log evidence {post.log_evidence:.3f} +- {post.log_evidence_se:.3f}",
    )


def check_au_42_collapses_importance(directory):
    try:
        return False, str(pax.importance(*load_borehole(directory, "AU-42", 0.005), key=KEY))
    except pax.InferenceError as error:
        return error.status == pax.Status.COLLAPSED, str(error)


def load_eight_schools(directory):
    data = json.loads((directory / "eight_schools" / "data.json").read_text())
    return pax.examples.eight_schools(data["y"], data["sigma"])


def check_eight_schools_by_importance(directory):
    post = pax.importance(*load_eight_schools(directory), key=KEY)
    return compare_with_posteriordb(post, directory / "eight_schools" / "reference.csv")


def check_au_42_by_solve(directory):
    example = load_borehole(directory, "AU-42", 0.005)
    exact, sampled = (pax.solve(*example, key=KEY, method=name) for name in ("auto", "tempering"))
    mean, sd, log_evidence = compute_closed_form(*example)
    max_error = max(np.max(abs(exact.mean - mean) / sd), np.max(abs(exact.std / sd - 1)))
    max_error = max(max_error, abs(exact.log_evidence - log_evidence))
    passed, details = compare_with_closed_form(sampled, example)
    return (
        passed and max_error < 0.01,
        f"{exact.method} within {max_error:.0e} of float64; {details}",
    )


def check_eight_schools_by_solve(directory):
    post = pax.solve(*load_eight_schools(directory), key=KEY)
    return compare_with_posteriordb(post, directory / "eight_schools" / "reference.csv")


def build_gp_regression(directory):
    data = json.loads((directory / "gp_regression" / "data.json").read_text())
    distances = np.subtract.outer(data["x"], data["x"]).astype(float)
    prior = pax.priors.Joint(
        rho=pax.priors.Gamma(25, 1 / 4),
        alpha=pax.priors.HalfNormal(2),
        sigma=pax.priors.HalfNormal(),
    )

    def build_noise(x):
        kernel = x["alpha"] ** 2 * jnp.exp(-(distances**2) / (2 * x["rho"] ** 2))
        return pax.noise.Gaussian(cov=kernel + (x["sigma"] + 1e-4) * np.eye(len(distances)))

    return pax.Problem(prior, lambda x: jnp.zeros(len(distances)), build_noise), np.array(data["y"])


def check_gp_regression_by_solve(directory):
    post = pax.solve(*build_gp_regression(directory), key=KEY)
    return compare_with_posteriordb(post, directory / "gp_regression" / "reference.csv")


def sample_with_nuts(problem, y):
    def run_chain(key):
        def log_density(z):
            return problem.noise.log_density(y, problem.predict(z).signal) - z @ z / 2

        z = run_numpyro_nuts(log_density, problem.prior.dim, True, key, 2500, warmup_steps=1000)
        return jax.vmap(problem.prior)(z)

    return np.array(list(map(jax.jit(run_chain), jax.random.split(KEY, 4))))


def load_sounding(directory, noise_class):
    rows = read_csv(directory / "magnetotelluric" / "sounding.csv")
    names = "frequency_Hz", "rho_a_ohm_m", "phase_deg", "rho_a_err_ohm_m", "phase_err_deg"
    return pax.examples.magnetotelluric(*(rows[name] for name in names), law=noise_class)


def check_sounding_by_solve(directory):
    """Compare with four NUTS chains under each noise model, and report each log evidence."""
    from numpyro.diagnostics import effective_sample_size

    passed, lines = True, []
    for noise_class in pax.noise.Gaussian, pax.noise.Laplace:
        post = pax.solve(*load_sounding(directory, noise_class), key=KEY)
        draws = sample_with_nuts(*load_sounding(directory, noise_class))
        mean, sd, chain_sds = draws.mean(axis=(0, 1)), draws.std(axis=(0, 1)), draws.std(axis=1)
        errors = np.hypot(post.mcse, sd / np.sqrt(effective_sample_size(draws)))
        max_z_score, sd_errors = np.max(abs(post.mean - mean) / errors), abs(post.std / sd - 1)
        passed &= max_z_score < MAX_Z_SCORE and sd_errors.max() < 0.15
        lines.append(
            f"{noise_class.__name__}: {post.num_draws:,} evaluations, "
            f"means within {max_z_score:.1f} standard errors, sds within {sd_errors.max():.1%} "
            f"(single chains {abs(chain_sds / sd - 1).max():.1%}), "
            f"log evidence {post.log_evidence:.2f} +- {post.log_evidence_se:.2f}"
        )
    return passed, "; ".join(lines)


def check_poisson_forward_vectors(directory):
    forward = jax.jit(pax.examples.poisson(key=KEY).problem.forward)
    pairs = json.loads((directory / "poisson64" / "forward_tests.json").read_text())
    max_error = max(
        np.max(abs(forward(np.array(pair["theta"])) / np.array(pair["z"]) - 1)) for pair in pairs
    )
    return max_error < 1e-4, f"{len(pairs)} vectors within {max_error:.0e}"


def check_poisson_by_solve(directory):
    """An evaluation is counted as two solves, one forward and one adjoint."""
    y = read_csv(directory / "poisson64" / "measurements.csv")["z_hat"]
    post = pax.solve(*pax.examples.poisson(y), key=KEY)
    rows = read_csv(directory / "poisson64" / "posterior_means.csv")
    is_precise = rows["two_sigma_of_mean"] < 3e-4 * rows["mean"]
    errors, mcse = abs(post.mean - rows["mean"])[is_precise], post.mcse[is_precise]
    cost = 2 * post.num_draws / post.ess
    subset_cost = 2 * post.num_draws * np.max(mcse / post.std[is_precise]) ** 2
    tolerances = np.maximum(0.03 * rows["mean"][is_precise], 3 * mcse)
    return np.all(errors < tolerances) and cost <= MAX_SOLVES_PER_EFFECTIVE_DRAW, (
        f"{is_precise.sum()} means within {np.max(errors / rows['mean'][is_precise]):.2%} and "
        f"{np.max(errors / mcse):.1f} mcse; ESS {post.ess:,.0f}, {cost:,.0f} solves per effective "
        f"draw over all means, {subset_cost:,.0f} over these means; "
        f"log evidence {post.log_evidence:.2f} +- {post.log_evidence_se:.2f}"
    )


def add_drift(drift, x, t):
    return x + drift


def load_nile(directory, start=0.0, drift=0.0):
    transition = pax.filtering.Transition(
        Partial(add_drift, drift), pax.noise.Gaussian(1469.1**0.5)
    )
    initial, noise = pax.priors.Normal(start, 1e7**0.5), pax.noise.Gaussian(15099**0.5)
    model = pax.StateSpaceModel(initial, transition, jnp.asarray, noise)
    return model, read_csv(directory / "nile" / "nile.csv")["volume"]


def check_nile_errors(directory):
    """Check the RMSE of the filtered means in posterior sds, by particle count and model error."""
    exact = pax.filtering.kalman_filter(*load_nile(directory))

    def compute_rmse(size, steps=slice(None), **misspecification):
        keys, options = jax.random.split(KEY, 8), {"num_particles": size, "progress": False}
        means = [
            pax.particle_filter(*load_nile(directory, **misspecification), key=key, **options).mean
            for key in keys
        ]
        return np.sqrt(np.mean(((np.array(means) - exact.mean) / exact.std)[:, steps] ** 2))

    size_errors = np.array([compute_rmse(size) for size in (10**4, 10**5, 10**6)])
    start_errors = [
        compute_rmse(10**6, steps, start=4000.0) for steps in (slice(1), slice(50, None))
    ]
    drift_errors = [compute_rmse(10**5, drift=drift) for drift in (5.0, 10.0)]
    slope = np.log10(size_errors[2] / size_errors[0]) / 2
    return abs(slope + 0.5) < 0.1 and start_errors[1] < start_errors[0] / 10, (
        f"1e4 to 1e6 particles {size_errors.round(4)}, slope {slope:.2f}; start off by 4000: "
        f"{start_errors[0]:.3f} at first, {start_errors[1]:.3f} late; "
        f"drifts of 5 and 10: {np.round(drift_errors, 2)}"
    )


def check_nile_by_kalman_and_particles(directory):
    model, ys = load_nile(directory)
    exact, post = pax.filtering.kalman_filter(model, ys), pax.particle_filter(model, ys, key=KEY)
    actual = [exact.log_evidence, exact.mean[-1], exact.std[-1] ** 2]
    max_z_score = np.max(abs(post.mean - exact.mean) / post.mcse)
    passed = np.allclose(
        actual, [NILE_LOG_EVIDENCE, 798.370, 4032.16], rtol=0, atol=[2e-4, 1e-3, 1e-2]
    )
    passed &= abs(post.log_evidence - NILE_LOG_EVIDENCE) < MAX_Z_SCORE * post.log_evidence_se
    return passed and max_z_score < 4.5, (  # a maximum over all steps, so above MAX_Z_SCORE
        f"log evidence {exact.log_evidence:.4f}; by particles {post.log_evidence:.3f} "
        f"+- {post.log_evidence_se:.3f}, means within {max_z_score:.1f} mcse"
    )


CHECKS = {
    "au_2_by_importance": check_au_2_by_importance,
    "au_2_with_heavy_tails": check_au_2_with_heavy_tails,
    "au_42_is_refused_by_importance": check_au_42_collapses_importance,
    "eight_schools_by_importance": check_eight_schools_by_importance,
    "au_42_by_solve": check_au_42_by_solve,
    "eight_schools_by_solve": check_eight_schools_by_solve,
    "gp_regression_by_solve": check_gp_regression_by_solve,
    "poisson_forward_vectors": check_poisson_forward_vectors,
    "nile_by_kalman_and_particles": check_nile_by_kalman_and_particles,
    "nile_errors": check_nile_errors,
}
SLOW_CHECKS = {
    "sounding_by_solve": check_sounding_by_solve,
    "poisson_by_solve": check_poisson_by_solve,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="laid out as docs/benchmarks.md describes")
    parser.add_argument("--match", default="", help="run the checks whose names contain this")
    parser.add_argument(
        "--slow", action="store_true", help="add the sounding and Poisson posteriors"
    )
    parser.add_argument(
        "--accelerator-forms", action="store_true", help="use the GPU's kernels on any device"
    )
    options = parser.parse_args()
    has_failed = False
    for name, check in (CHECKS | (SLOW_CHECKS if options.slow else {})).items():
        if options.match in name:
            start_time = time.perf_counter()
            with platform.use_accelerator_forms(options.accelerator_forms):
                passed, details = check(options.directory)
            title = f"{name} ({time.perf_counter() - start_time:.0f} s)"
            print(f"{'ok' if passed else 'FAILED':<7}{title}: {details}", flush=True)
            has_failed |= not passed
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
