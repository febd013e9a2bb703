import jax

from probgraph.core.graph import evaluate, free_variables
from probgraph.core.leaves import SharedVariable


def on_host(outputs, values=None):
    """Nodes of known shapes, computed op by op, which spares a test a compilation."""
    leaves, structure = jax.tree.flatten(outputs)
    shared = {x: x.get_value() for x in free_variables(leaves) if isinstance(x, SharedVariable)}
    return jax.tree.unflatten(structure, evaluate(leaves, shared | (values or {})))
