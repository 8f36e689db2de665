"""Named problems, shared by the demo, the tests, the benchmarks and the notebooks."""

from posterax.examples.base import Example
from posterax.examples.borehole_problem import borehole, borehole_years, simulated_log
from posterax.examples.deblurring_problem import deblurring
from posterax.examples.deconvolution_problem import deconvolution
from posterax.examples.eight_schools_problem import eight_schools
from posterax.examples.image import phantom
from posterax.examples.magnetotelluric_problem import magnetotelluric
from posterax.examples.poisson_problem import poisson
from posterax.examples.saturating_sensors_problem import saturating_sensors
from posterax.examples.tomography_problem import tomography

__all__ = [
    "Example",
    "borehole",
    "borehole_years",
    "deblurring",
    "deconvolution",
    "eight_schools",
    "magnetotelluric",
    "phantom",
    "poisson",
    "saturating_sensors",
    "simulated_log",
    "tomography",
]
