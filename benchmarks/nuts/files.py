"""The public data, in the folders that the variables POSTERIORDB and LME4 name."""

from __future__ import annotations

import json
import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

Data = dict[str, Any]


def read_posteriordb(folder: str, name: str) -> Any:
    root = _folder("POSTERIORDB", "a clone of github.com/stan-dev/posteriordb")
    with zipfile.ZipFile(root / "posterior_database" / folder / f"{name}.json.zip") as archive:
        return json.loads(archive.read(f"{name}.json"))


def posteriordb_data(name: str) -> Data:
    fields = read_posteriordb("data/data", name)
    return {name: np.array(x) if isinstance(x, list) else x for name, x in fields.items()}


def lme4_table(name: str, dtype: type) -> Data:
    """The columns of a data set of lme4, all of one type."""
    path = _folder("LME4", "a folder with lme4's InstEval.csv and VerbAgg.csv") / f"{name}.csv"
    header, *rows = path.read_text().splitlines()
    return dict(zip(header.split(","), np.loadtxt(rows, dtype, delimiter=",", unpack=True)))


def _folder(variable: str, contents: str) -> Path:
    if not (folder := os.environ.get(variable)):
        raise FileNotFoundError(f"Set {variable} to {contents}.")
    return Path(folder)
