"""A model as a likelihood over the unit cube, for nested sampling."""
