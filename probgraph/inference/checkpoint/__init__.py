"""A sampler's state in a file, from which another process goes on.

See docs/inference/checkpoints.md.
"""

from probgraph.inference.checkpoint.file import Checkpoint, CheckpointError

__all__ = ["Checkpoint", "CheckpointError"]
