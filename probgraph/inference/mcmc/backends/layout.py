"""Whether chains run on threads or vectorized, and on which devices."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from probgraph.core.runtime import processes
from probgraph.core.runtime.devices import Devices, mesh_of
from probgraph.inference import options
from probgraph.inference.hardware import default_mesh, is_accelerated
from probgraph.inference.mcmc.settings import Settings

CHAIN_METHODS = ("auto", "threads", "vectorized")
SPLITS = ("chains", "data")
DTYPES = ("float64", "float32")


class Layout(NamedTuple):
    """The options of a run whose chains are vectorized.

    Attributes:
        mesh: The devices.
        split: What they divide: the "chains" or the "data".
        dtype: Of the chains' state and of the density.
        superchains: The number of groups of consecutive chains that share a start, if any do.
    """

    mesh: Mesh
    split: str = "chains"
    dtype: str = "float64"
    superchains: int | None = None

    def fixed(self, settings: Settings) -> dict[str, Any]:
        """What `Settings.fixed` lacks. The devices may change, as they only affect rounding."""
        sampler = f"vectorized {settings.sampler}"
        return {"sampler": sampler, "dtype": self.dtype, "superchains": self.superchains}


def layout_of(
    sampler: str,
    chains: int,
    *,
    threads: int | None = None,
    chain_method: str = "auto",
    devices: Devices | None = None,
    split: str = "chains",
    dtype: Any = "float64",
    superchains: int | None = None,
) -> Layout | None:
    """The layout that these options of `sample` ask for, or None for threads."""
    dtype = _dtype_name(dtype)
    options.choice("chain_method", chain_method, CHAIN_METHODS)
    options.choice("split", split, SPLITS)
    options.choice("dtype", dtype, DTYPES)
    if split == "data" and processes.default_devices(devices) is None:
        raise ValueError("split='data' divides the data among devices, so it needs devices=")
    in_favour = {
        "chain_method='vectorized'": chain_method == "vectorized",
        "sampler='chees'": sampler == "chees",
        "devices=": devices is not None,
        "split='data'": split == "data",
        "dtype='float32'": dtype == "float32",
        "superchains=": superchains is not None,
    }
    against = {
        "chain_method='threads'": chain_method == "threads",
        f"sampler={sampler!r}": sampler in ("slice", "tempering", "numpyro"),
        "threads=": threads is not None,
    }
    request, obstacle = (next(filter(each.get, each), None) for each in (in_favour, against))
    if request and obstacle:
        raise ValueError(
            f"{request} runs the chains as one vectorized program, which {obstacle} rules out"
        )
    devices = processes.default_devices(devices)
    if obstacle or not (request or devices is not None or is_accelerated()):
        return None
    if sampler == "chees" and chains < 2:
        raise ValueError(
            "sampler='chees' learns from the spread of many chains, so it needs several"
        )
    if sampler == "chees" and superchains is None:
        superchains = _default_superchains(chains)
    mesh = default_mesh() if devices is None else mesh_of(devices)
    return Layout(mesh, split, dtype, _check_superchains(superchains, chains))


def _dtype_name(dtype: Any) -> Any:
    is_type = isinstance(dtype, type | np.dtype)
    return np.dtype(dtype).name if is_type else dtype


def _default_superchains(chains: int) -> int:
    """The divisor of `chains` that is nearest to its square root, from 4 up if there is one."""
    divisors = [k for k in range(min(4, chains), chains + 1) if chains % k == 0]
    return min(divisors, key=lambda k: round(abs(math.log(k * k / chains)), 9))


def _check_superchains(count: Any, chains: int) -> int | None:
    if count is None:
        return None
    if chains % (count := options.integer("superchains", count, 2)):
        raise ValueError(f"superchains must divide the {chains} chains, not {count}")
    return int(count)
