"""Recover 500 years of surface temperature from a simulated borehole log."""

import argparse
import importlib.util
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

import posterax as pax
from posterax.utils import validation

_NOISE_ALPHAS = {"Gaussian noise": 2.0, "sub-Gaussian noise, alpha 1.5": 1.5}
_YEARS = pax.examples.borehole_years()
_NOISE_STD = 0.05  # K, as in the simulated log
_MAX_WARMUP_DRAWS = 10**6  # an untimed run compiles the kernels


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse_arguments(arguments)
    data_key, key = jax.random.split(jax.random.key(options.seed))
    depth, temperature, truth = pax.examples.simulated_log(data_key)
    print(
        f"A simulated log of {depth.size} temperatures to {depth[-1]:.0f} m, "
        f"noise sd {_NOISE_STD} K"
    )
    posteriors = {}
    for name, alpha in _NOISE_ALPHAS.items():
        problem, y = pax.examples.borehole(depth, temperature, _NOISE_STD, alpha=alpha)
        warmup_draws = min(options.draws, _MAX_WARMUP_DRAWS)
        warmup = pax.importance(problem, y, key=key, num_draws=warmup_draws, throw=False)
        warmup.ess.block_until_ready()
        start_time = time.perf_counter()
        try:
            posteriors[name] = pax.importance(problem, y, key=key, num_draws=options.draws)
        except pax.InferenceError as error:
            print(f"{name}: {error}", file=sys.stderr)
            return 1
        _print_summary(name, posteriors[name], truth, time.perf_counter() - start_time)
    if options.plot:
        _save_plot(posteriors, truth, options.plot)
    return 0


def _parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m posterax", description=__doc__)
    parser.add_argument("--draws", type=float, default=1e7, help="prior draws (default 1e7)")
    parser.add_argument(
        "--seed", type=int, default=0, help="random seed of the log and the draws (default 0)"
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="save a plot of the credible bands"
    )
    options = parser.parse_args(arguments)
    try:
        options.draws = validation.as_count(
            "--draws", options.draws, maximum=validation.MAX_STREAMED_COUNT
        )
    except ValueError as error:
        parser.error(str(error))
    if not 0 <= options.seed < 2**32:
        parser.error(f"--seed must lie between 0 and {2**32 - 1}")
    if options.plot:
        if not importlib.util.find_spec("matplotlib"):
            parser.error("--plot requires matplotlib: pip install matplotlib")
        from matplotlib.backend_bases import FigureCanvasBase

        formats = FigureCanvasBase.get_supported_filetypes()
        if options.plot.suffix[1:].lower() not in formats or not options.plot.parent.is_dir():
            parser.error(
                f"--plot must be in an existing directory, with an extension in {list(formats)}"
            )
    return options


def _print_summary(name: str, posterior: pax.Posterior, truth: np.ndarray, seconds: float) -> None:
    lower, upper = posterior.interval(0.9)
    table = np.column_stack(
        [_YEARS, truth, posterior.mean, posterior.mcse, posterior.std, lower, upper]
    )
    print(f"\n{name}: surface temperature anomaly in K")
    print(f"{'years ago':>9}{'truth':>8}{'mean':>8}{'mcse':>8}{'std':>7}{'90% band':>16}")
    for row in table[3::4]:
        print("{:9.0f}{:8.2f}{:8.3f}{:8.4f}{:7.2f}{:8.2f} to{:6.2f}".format(*row))
    print(
        f"log evidence {posterior.log_evidence:.3f} +- {posterior.log_evidence_se:.3f}, "
        f"ESS {posterior.ess:,.0f}, Pareto k {posterior.pareto_k:.2f}\n"
        f"{posterior.num_draws:,} draws in {seconds:.2f} s on {jax.default_backend()}: "
        f"{posterior.num_draws / seconds / 1e6:.1f} million draws a second"
    )


def _save_plot(
    posteriors: dict[str, pax.ImportancePosterior], truth: np.ndarray, path: Path
) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 3.6), layout="constrained")
    axes = figure.subplots(1, len(posteriors), sharey=True)
    for ax, (name, posterior) in zip(axes, posteriors.items(), strict=True):
        pax.plot.band(posterior, _YEARS, truth=truth, ax=ax)
        ax.set(title=name, xlabel="years before logging", xlim=(500, 0))
    axes[0].set_ylabel("surface temperature anomaly (K)")
    axes[0].legend()
    figure.savefig(path)


if __name__ == "__main__":
    sys.exit(main())
