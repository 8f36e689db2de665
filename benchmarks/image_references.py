"""Exact posteriors of the image-sized problems, in float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import posterax as pax

NOISE_SCALE = 0.02
LENGTH_PRIOR, SD_PRIOR = (np.log(0.2), 0.7), (0.0, 0.5)  # the centre and scale of each logarithm


def solve_deblurring(problem, y, noise_scale=NOISE_SCALE):
    """Return the mean, std and log evidence of `examples.deblurring`, by the Fourier transform."""
    impulse = jnp.zeros(y.shape).at[0, 0].set(1)
    covariance = problem.prior(jax.vjp(problem.prior, jnp.zeros(y.size))[1](impulse)[0])
    transfer, spectrum, data = (
        np.fft.fft2(np.asarray(image, float)) for image in (problem.forward(impulse), covariance, y)
    )
    transfer, spectrum = transfer.real, spectrum.real
    variance = transfer**2 * spectrum + noise_scale**2
    mean = np.fft.ifft2(spectrum * transfer / variance * data).real
    log_evidence = -np.sum(np.log(2 * np.pi * variance) + abs(data) ** 2 / y.size / variance) / 2
    return mean, np.sqrt(np.mean(spectrum * noise_scale**2 / variance)), log_evidence


def build_blur(size):
    kernel = np.exp(-((np.subtract.outer(*[np.arange(size)] * 2) / size / 0.03) ** 2) / 2)
    return kernel / kernel.sum(axis=1, keepdims=True)


def build_hierarchical(size):
    """Deconvolution under a Matern prior of unknown length and sd."""
    hyper = pax.priors.Joint(
        length=pax.priors.LogNormal(*LENGTH_PRIOR), sd=pax.priors.LogNormal(*SD_PRIOR)
    )
    prior = pax.priors.Hierarchical(hyper, lambda h: pax.priors.Matern(size, h["length"], h["sd"]))
    blur = jnp.asarray(build_blur(size), float)
    problem = pax.Problem(prior, lambda x: blur @ x["value"], pax.noise.Gaussian(NOISE_SCALE))
    return problem, problem.simulate(jax.random.key(0))[1]


def solve_hierarchical(problem, y):
    """Return the means and stds of (length, sd, field), and the log evidence, by quadrature."""
    size, grid, y = y.size, np.arange(-5, 5, 0.125), np.asarray(y, float)
    blur = build_blur(size)

    @jax.jit
    def compute_factor(length):
        prior = pax.priors.Matern(size, length)
        return jax.jacfwd(prior)(jnp.zeros(prior.dim))

    log_weights, means, variances = [], [], []
    for length_score in grid:
        length = np.exp(LENGTH_PRIOR[0] + LENGTH_PRIOR[1] * length_score)
        factor = np.asarray(compute_factor(length), float)
        left, singular, right = np.linalg.svd(blur @ factor, full_matrices=False)
        directions, data = factor @ right.T, left.T @ y
        for sd_score in grid:
            sd = np.exp(SD_PRIOR[0] + SD_PRIOR[1] * sd_score)
            total = (sd * singular) ** 2 + NOISE_SCALE**2
            misfit = np.sum(np.log(2 * np.pi * total) + data**2 / total)
            log_weights.append(-(misfit + length_score**2 + sd_score**2) / 2)
            means.append([length, sd, *directions @ (sd**2 * singular * data / total)])
            explained = directions**2 @ ((sd * singular) ** 2 / total)
            variances.append([0, 0, *sd**2 * (np.sum(factor**2, axis=1) - explained)])
    weights = special.softmax(log_weights)
    mean = weights @ means
    std = np.sqrt(weights @ (np.array(variances) + (np.array(means) - mean) ** 2))
    return mean, std, special.logsumexp(log_weights) + np.log(0.125**2 / (2 * np.pi))
