"""Random draws in a graph, with the interface of NumPy's Generator."""

from __future__ import annotations

from probgraph.core.node import ArrayLike, Node
from probgraph.core.ops.noise import Keys
from probgraph.core.ops.shapes import ShapeLike
from probgraph.distributions.bounded import Uniform
from probgraph.distributions.distribution import Distribution
from probgraph.distributions.positive import Gamma
from probgraph.distributions.unbounded import Normal


class RandomStream(Keys):
    """A source of random nodes. Each call of a compiled function draws them afresh.

    Args:
        seed: A non-negative integer, or None for fresh entropy.
    """

    def draw(self, distribution: Distribution, size: ShapeLike = None) -> Node:
        """A draw from any distribution. `size` includes its batch axes, but not its event axes."""
        if not isinstance(distribution, Distribution):
            raise TypeError(f"draw takes a distribution, not {distribution!r}.")
        return distribution._draw(self, distribution.batch_shape if size is None else size)

    def uniform(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0, size: ShapeLike = None) -> Node:
        return self.draw(Uniform(low, high), size)

    def normal(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0, size: ShapeLike = None) -> Node:
        return self.draw(Normal(loc, scale), size)

    def gamma(self, shape: ArrayLike, scale: ArrayLike = 1.0, size: ShapeLike = None) -> Node:
        return self.draw(Gamma(shape, 1 / scale), size)
