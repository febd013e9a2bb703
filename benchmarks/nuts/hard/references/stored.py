"""The stored moments, and the scale on which they are taken.

A horseshoe's local scales have no mean, and an effect with four levels has next to no variance. So
each scalar, or its log if it is positive, is compared as asinh((x - centre) / width), where the
width spans about 80% of the posterior. That is nearly linear in the bulk and logarithmic in the
tails, so every moment exists and its Monte Carlo error can be estimated.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np

from benchmarks.nuts.rule import Draws, Moments, all_moments, scalars

PATH = Path(__file__).with_name("moments.npz")
ENTRY = np.dtype(
    [("log", "?"), ("centre", "f4"), ("width", "f2"), *((name, "f2") for name in Moments._fields)]
)

Reference = dict[str, np.ndarray]  # for each latent, an array of its shape and of type ENTRY


def load(posterior: str) -> Reference:
    with np.load(PATH) as file:
        keys = (key.split(".") for key in file)
        found = {name: file[f"{owner}.{name}"] for owner, name in keys if owner == posterior}
    if not found:
        raise FileNotFoundError(f"Make the reference with `python -m {__package__} {posterior}`.")
    return found


def save(posterior: str, reference: Reference) -> None:
    """Replace this posterior's reference, and keep the others."""
    entries = dict(np.load(PATH)) if PATH.exists() else {}
    entries = {key: x for key, x in entries.items() if not key.startswith(f"{posterior}.")}
    entries |= {f"{posterior}.{name}": x for name, x in reference.items()}
    np.savez_compressed(PATH, **entries)


def expected_moments(reference: Reference) -> dict[str, Moments]:
    columns = scalars({name: entries[None, None] for name, entries in reference.items()})
    return {name: Moments(*x.item()[-len(Moments._fields) :]) for name, x in columns.items()}


def rescale(x: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """Values of one latent, on the scale of its stored moments."""
    x = np.log(x) if entries["log"].all() else x
    return np.arcsinh((x - entries["centre"]) / entries["width"].astype(float))


def new_entries(log: bool, centre: np.ndarray, width: np.ndarray) -> np.ndarray:
    entries = np.zeros(np.shape(centre), ENTRY)
    entries["log"], entries["centre"], entries["width"] = log, centre, width
    return entries


def from_draws(draws: Draws) -> Reference:
    reference = {}
    for name, x in draws.items():
        log = bool((x > 0).all())
        low, centre, high = np.quantile(np.log(x) if log else x, [0.1, 0.5, 0.9], axis=(0, 1))
        entries = reference[name] = new_entries(log, centre, high - low)
        found = all_moments(scalars({name: rescale(x, entries)}))
        for field, values in zip(Moments._fields, zip(*found.values())):
            entries[field] = np.reshape(values, entries.shape)
    return reference
