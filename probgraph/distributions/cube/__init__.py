"""Maps from the unit cube, under which uniform points become draws from a distribution."""

from probgraph.distributions.cube import arrays  # noqa: F401  (it registers its maps)
from probgraph.distributions.cube.maps import Cube, from_cube, ordered_from_cube

__all__ = ["Cube", "from_cube", "ordered_from_cube"]
