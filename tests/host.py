import jax

from probgraph.core.graph.leaves import SharedVariable
from probgraph.core.graph.traversal import evaluate, free_variables


def on_host(outputs, values=None):
    """Nodes of known shapes, computed op by op, which spares a test a compilation."""
    leaves, structure = jax.tree.flatten(outputs)
    shared = {x: x.get_value() for x in free_variables(leaves) if isinstance(x, SharedVariable)}
    return jax.tree.unflatten(structure, evaluate(leaves, shared | (values or {})))
