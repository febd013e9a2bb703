"""The value and gradient of four kinds of graph, beside PyTensor and hand-written JAX."""
