"""A NumPyro model as a `Model`: traced, described site by site, declared and checked."""
