"""The model spec: the variables and data that a model has declared."""
