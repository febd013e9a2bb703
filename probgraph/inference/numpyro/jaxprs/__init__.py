"""JAX's traced programs as graphs: common primitives as our ops, and the rest whole and opaque."""

from probgraph.inference.numpyro.jaxprs.translation import TracedFunction, Translator

__all__ = ["TracedFunction", "Translator"]
