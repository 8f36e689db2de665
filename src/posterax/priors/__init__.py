"""Prior distributions, as pushforwards of white noise: x = prior(z) with z ~ N(0, I)."""

from posterax.priors.adapter import from_numpyro
from posterax.priors.base import Prior, Pushforward
from posterax.priors.besov import Besov
from posterax.priors.brownian import Brownian
from posterax.priors.composite import Hierarchical, Joint, Projected, ScaleMixture
from posterax.priors.dirichlet import Dirichlet
from posterax.priors.discrete import Categorical, DiscreteUniform
from posterax.priors.gamma import Gamma
from posterax.priors.gamma_clock import GammaClock
from posterax.priors.gaussian import Gaussian
from posterax.priors.karhunen_loeve import KarhunenLoeve
from posterax.priors.maps import Clipped, Discretized, Exponentiated, LevelSet, Mapped
from posterax.priors.markov_random_field import CauchyMRF, LaplaceMRF, TotalVariationField
from posterax.priors.matern import Matern
from posterax.priors.nested import (
    BrownianBridge,
    NestedBrownian,
    PathDependentIntegral,
    StochasticIntegral,
    TotalVariation,
)
from posterax.priors.ordered import Ordered
from posterax.priors.reweighted import Reweighted
from posterax.priors.scalar import (
    HalfCauchy,
    HalfNormal,
    Laplace,
    LogNormal,
    Normal,
    Stable,
    Uniform,
)
from posterax.priors.series import Series
from posterax.priors.sphere import UniformSphere
from posterax.priors.student import HalfStudentT, StudentT
from posterax.priors.sub_gaussian import PositiveStable, SubGaussian
from posterax.priors.truncated import TruncatedNormal

__all__ = [
    "Besov",
    "Brownian",
    "BrownianBridge",
    "Categorical",
    "CauchyMRF",
    "Clipped",
    "Dirichlet",
    "DiscreteUniform",
    "Discretized",
    "Exponentiated",
    "Gamma",
    "GammaClock",
    "Gaussian",
    "HalfCauchy",
    "HalfNormal",
    "HalfStudentT",
    "Hierarchical",
    "Joint",
    "KarhunenLoeve",
    "Laplace",
    "LaplaceMRF",
    "LevelSet",
    "LogNormal",
    "Mapped",
    "Matern",
    "NestedBrownian",
    "Normal",
    "Ordered",
    "PathDependentIntegral",
    "PositiveStable",
    "Prior",
    "Projected",
    "Pushforward",
    "Reweighted",
    "ScaleMixture",
    "Series",
    "Stable",
    "StochasticIntegral",
    "StudentT",
    "SubGaussian",
    "TotalVariation",
    "TotalVariationField",
    "TruncatedNormal",
    "Uniform",
    "UniformSphere",
    "from_numpyro",
]
