"""Fast posteriors with calibrated error bars for Bayesian inverse problems."""

from posterax import examples, filtering, measures, noise, plot, priors, sequence
from posterax.checks.calibration import Calibration, check_calibration
from posterax.checks.predictive import sample_predictive
from posterax.export import to_arviz, to_xarray
from posterax.filtering import StateSpaceModel, particle_filter
from posterax.inference.fit import fit
from posterax.inference.importance import importance
from posterax.inference.mode import laplace_approximation, map_estimate
from posterax.inference.prior_sampling.state import ImportancePosterior
from posterax.inference.solve import solve
from posterax.inference.solve_batch import solve_batch
from posterax.inference.table.finalize import TablePosterior
from posterax.inference.table.labels import classes
from posterax.inference.weigh import weigh
from posterax.model.black_box import BlackBox, SimulatorError
from posterax.model.problem import Problem
from posterax.results.ensemble import Ensemble
from posterax.results.posterior import Posterior
from posterax.results.status import InferenceError, Status, UnreliableWarning
from posterax.runtime.checkpoint import CheckpointError
from posterax.storage import load, save
from posterax.studies import distances
from posterax.studies.convergence import Convergence, convergence

__all__ = [
    "BlackBox",
    "Calibration",
    "CheckpointError",
    "Convergence",
    "Ensemble",
    "ImportancePosterior",
    "InferenceError",
    "Posterior",
    "Problem",
    "SimulatorError",
    "StateSpaceModel",
    "Status",
    "TablePosterior",
    "UnreliableWarning",
    "check_calibration",
    "classes",
    "convergence",
    "distances",
    "examples",
    "filtering",
    "fit",
    "importance",
    "laplace_approximation",
    "load",
    "map_estimate",
    "measures",
    "noise",
    "particle_filter",
    "plot",
    "priors",
    "sample_predictive",
    "save",
    "sequence",
    "solve",
    "solve_batch",
    "to_arviz",
    "to_xarray",
    "weigh",
]
