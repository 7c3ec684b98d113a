"""The type of any model's validated training data."""

from pmmstan.data.design import Design
from pmmstan.data.observations import Observations

type ModelFrame = Design | Observations
