"""The ops: each with its type rule, lowering, evaluation, derivative, batching and sharding."""
