"""The symbolic graph: nodes, ops, gradients, loops, rewrites and compilation."""
