"""The types and functions that a result file may name.

The names are part of the format: a class may move or be renamed, but its name here must not
change. Fields are stored by name, so a new field of a dataclass or namedtuple needs only a default.
"""

from collections.abc import Callable
from typing import Any

from posterax import sequence
from posterax.checks.calibration import Calibration
from posterax.filtering.ensemble_kalman import EnsembleEstimate
from posterax.filtering.lag import Drift
from posterax.filtering.particles import FilterState
from posterax.filtering.replicate import FilterConfig, FilterReplicate
from posterax.inference.fit import Fit
from posterax.inference.linear_gaussian import GaussianPosterior
from posterax.inference.mode import LaplaceApproximation, Mode
from posterax.inference.precision import RoundingReport
from posterax.inference.prior_sampling.fingerprint import Fingerprint
from posterax.inference.prior_sampling.state import (
    ImportancePosterior,
    ImportanceRun,
    ImportanceState,
    RunDiagnostics,
)
from posterax.inference.solver.result import SolvePosterior, SolverDiagnostics, Unconverged
from posterax.inference.table.finalize import TablePosterior
from posterax.measures.estimates import ConditionalExpectation
from posterax.measures.kinds import Discrete
from posterax.noise import bases, block_whitening, brownian, poisson, stationary, whitening
from posterax.noise.custom import TermwiseLikelihood
from posterax.noise.decomposable import Cauchy, IndependentT
from posterax.noise.joint import JointLikelihood
from posterax.noise.laplace import Laplace
from posterax.noise.product import ProductLikelihood
from posterax.noise.radial import RadialLikelihood
from posterax.noise.student import PowerProfile, ScaleFreeLikelihood
from posterax.noise.subordinated import BlockLikelihood
from posterax.noise.tabulated_profile import TabulatedProfile
from posterax.noise.whitened import LinearProfile
from posterax.numerics.compensated import CompensatedSum
from posterax.results.ensemble import Ensemble
from posterax.results.posterior import Posterior
from posterax.results.series import SeriesPosterior, StepFailure
from posterax.rng.counter import CounterRNG
from posterax.stats.accumulator import Accumulator, Moments
from posterax.stats.top_k import TopK
from posterax.studies.convergence import Change, Convergence
from posterax.studies.coupling import Estimate
from posterax.studies.distances import Stability, Variation
from posterax.utils.data_layout import DataLayout

_RESULT_TYPES: dict[str, type] = {
    "calibration": Calibration,
    "conditional_expectation": ConditionalExpectation,
    "convergence": Convergence,
    "discrete_measure": Discrete,
    "ensemble": Ensemble,
    "ensemble_estimate": EnsembleEstimate,
    "filter_state": FilterState,
    "fit": Fit,
    "gaussian_posterior": GaussianPosterior,
    "importance_posterior": ImportancePosterior,
    "laplace_approximation": LaplaceApproximation,
    "mode": Mode,
    "posterior": Posterior,
    "sequence_moments": sequence.Moments,
    "sequence_risk": sequence.Risk,
    "series_posterior": SeriesPosterior,
    "solve_posterior": SolvePosterior,
    "stability": Stability,
    "table_posterior": TablePosterior,
    "variation": Variation,
}

_FIELD_TYPES: dict[str, type] = {
    "accumulator": Accumulator,
    "accumulator_moments": Moments,
    "compensated_sum": CompensatedSum,
    "counter_rng": CounterRNG,
    "estimate": Estimate,
    "filter_config": FilterConfig,
    "filter_drift": Drift,
    "filter_replicate": FilterReplicate,
    "fingerprint": Fingerprint,
    "importance_diagnostics": RunDiagnostics,
    "importance_run": ImportanceRun,
    "importance_state": ImportanceState,
    "level_change": Change,
    "rounding_report": RoundingReport,
    "solver_diagnostics": SolverDiagnostics,
    "step_failure": StepFailure,
    "top_k": TopK,
    "unconverged": Unconverged,
}

# The parts of the centred likelihood that `ImportancePosterior.merge` evaluates.
_LIKELIHOOD_TYPES: dict[str, type] = {
    "block_likelihood": BlockLikelihood,
    "block_whitening": block_whitening.BlockWhitening,
    "cauchy_noise": Cauchy,
    "circulant_whitening": stationary.CirculantWhitening,
    "data_layout": DataLayout,
    "dense_whitening": whitening.DenseWhitening,
    "diagonal_whitening": whitening.DiagonalWhitening,
    "fourier_whitening": bases.FourierWhitening,
    "increment_whitening": brownian.IncrementWhitening,
    "independent_t_noise": IndependentT,
    "joint_likelihood": JointLikelihood,
    "laplace_noise": Laplace,
    "linear_profile": LinearProfile,
    "matrix_whitening": bases.MatrixWhitening,
    "poisson_noise": poisson.Poisson,
    "power_profile": PowerProfile,
    "product_likelihood": ProductLikelihood,
    "radial_likelihood": RadialLikelihood,
    "scale_free_likelihood": ScaleFreeLikelihood,
    "tabulated_profile": TabulatedProfile,
    "termwise_likelihood": TermwiseLikelihood,
    "whitener": whitening.Whitener,
    "whitening_operator": whitening.Operator,
}

TYPES = _RESULT_TYPES | _FIELD_TYPES | _LIKELIHOOD_TYPES

# The functions that those likelihoods hold in a `Partial`.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "poisson_log_probability": poisson._compute_log_probability,
    "whiten_blocks": block_whitening._whiten_blocks,
    "whiten_circulant": stationary._impute_and_whiten,
    "whiten_fourier": bases.FourierWhitening.whiten_rows,
    "whiten_increments": brownian._whiten_increments,
}
