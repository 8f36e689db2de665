"""Filtering, forecasting and smoothing in state-space models."""

from posterax.filtering.ensemble_kalman import EnsembleEstimate, ensemble_kalman_filter
from posterax.filtering.kalman import kalman_filter, kalman_smoother
from posterax.filtering.particles import FilterState, forecast, init, particle_filter, step
from posterax.filtering.resumption import resume
from posterax.filtering.smoothing import particle_smoother
from posterax.model.state_space import StateSpaceModel, Transition
from posterax.model.time_varying import TimeVarying
from posterax.results.series import SeriesPosterior

__all__ = [
    "EnsembleEstimate",
    "FilterState",
    "SeriesPosterior",
    "StateSpaceModel",
    "TimeVarying",
    "Transition",
    "ensemble_kalman_filter",
    "forecast",
    "init",
    "kalman_filter",
    "kalman_smoother",
    "particle_filter",
    "particle_smoother",
    "resume",
    "step",
]
