"""One run across several processes, on `jax.distributed`. See docs/scaling/hosts.md."""

from probgraph.core.hosts.joining import join_hosts

__all__ = ["join_hosts"]
