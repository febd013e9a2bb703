"""One training loop over Optax, for any loss that is written on the graph."""

from probgraph.models.training.checkpoints import load_params
from probgraph.models.training.data import epochs, in_batches
from probgraph.models.training.history import History
from probgraph.models.training.objective import Context, Loss
from probgraph.models.training.steps import NonFiniteError
from probgraph.models.training.trainer import Trainer

__all__ = [
    "Context",
    "History",
    "Loss",
    "NonFiniteError",
    "Trainer",
    "epochs",
    "in_batches",
    "load_params",
]
