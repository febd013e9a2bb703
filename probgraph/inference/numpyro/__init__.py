"""The bridge to NumPyro: importing its models, and fitting ours with its algorithms."""

from probgraph.imports import uncollected

with uncollected():
    from probgraph.inference.numpyro.exporting.model import to_numpyro
    from probgraph.inference.numpyro.exporting.nuts import sample_with_numpyro
    from probgraph.inference.numpyro.exporting.variational import fit_variational
    from probgraph.inference.numpyro.importing.model import from_numpyro

__all__ = ["fit_variational", "from_numpyro", "sample_with_numpyro", "to_numpyro"]
