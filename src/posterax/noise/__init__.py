"""Noise models: the distribution of the data y given the signal."""

from posterax.noise.adapter import from_numpyro
from posterax.noise.base import Noise
from posterax.noise.brownian import Brownian
from posterax.noise.custom import Custom
from posterax.noise.decomposable import Cauchy, Decomposable, IndependentT
from posterax.noise.dominated import Diffusion, Dominated, Restricted
from posterax.noise.gaussian import Gaussian
from posterax.noise.laplace import Laplace
from posterax.noise.plug_in import plug_in_clock, plug_in_scale
from posterax.noise.poisson import Poisson
from posterax.noise.scale_mixture import ScaleMixture
from posterax.noise.stationary import Stationary
from posterax.noise.student import StudentT, UnknownScale
from posterax.noise.sub_gaussian import SubGaussian
from posterax.noise.subordinated import Subordinated

__all__ = [
    "Brownian",
    "Cauchy",
    "Custom",
    "Decomposable",
    "Diffusion",
    "Dominated",
    "Gaussian",
    "IndependentT",
    "Laplace",
    "Noise",
    "Poisson",
    "Restricted",
    "ScaleMixture",
    "Stationary",
    "StudentT",
    "SubGaussian",
    "Subordinated",
    "UnknownScale",
    "from_numpyro",
    "plug_in_clock",
    "plug_in_scale",
]
