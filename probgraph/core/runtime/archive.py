"""Named arrays in a file that is versioned, written atomically, and holds no pickle.

The file is an uncompressed zip, which `numpy.load` can open: `NAME.npy` for each array, and
`header.json` with the kind of content, its format version, the arrays' names and any metadata.
"""

from __future__ import annotations

import contextlib
import glob
import io
import json
import os
import secrets
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

PathLike = str | os.PathLike[str]

_HEADER = "header.json"


class ArchiveError(ValueError):
    """A stored file is damaged, or holds something other than what was asked for."""


class Archive(NamedTuple):
    arrays: dict[str, np.ndarray]
    metadata: dict[str, Any]
    version: int


@contextlib.contextmanager
def write_atomically(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete and on disk, or not at all."""
    target = Path(path).resolve()  # a link keeps pointing at the file
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.part")
    try:
        with open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def discard_drafts(path: PathLike) -> None:
    """Delete what killed writers left beside `path`. Nothing else may be writing it."""
    target = Path(path).resolve()
    # The whole name, so that the drafts of a long one are never taken for another's.
    pattern = f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.part"
    with contextlib.suppress(OSError):
        for draft in target.parent.glob(pattern):
            draft.unlink()


def save(
    path: PathLike,
    arrays: Mapping[str, ArrayLike],
    *,
    kind: str,
    version: int,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write an archive. Equal contents give equal bytes.

    Args:
        path: The file. Its folder is made if need be.
        arrays: Arrays of numbers or of fixed-width text, by name.
        kind: What the file is, as a noun for messages, such as "training checkpoint".
        version: The version of that kind's layout, from 1.
        metadata: Anything that JSON can hold.
    """
    header = {"kind": kind, "version": version, "arrays": list(arrays)}
    text = json.dumps(header | {"metadata": dict(metadata or {})})
    with write_atomically(path) as file, zipfile.ZipFile(file, "w") as members:
        members.writestr(zipfile.ZipInfo(_HEADER), text)
        for name, array in arrays.items():
            with members.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def load(path: PathLike, *, kind: str, version: int) -> Archive:
    """Read an archive of this `kind`, in any format up to `version`.

    Raises:
        ArchiveError: It is damaged, of another kind, or of a later version.
        OSError: It cannot be opened.
    """
    with _open_archive(path, kind, version) as (members, header):
        arrays = {name: _array(members, name) for name in header["arrays"]}
        return Archive(arrays, dict(header["metadata"]), header["version"])


def check_replaceable(path: PathLike, *, kind: str, version: int) -> None:
    """Raise `ArchiveError` if there is a file at `path` whose header `load` would refuse."""
    with contextlib.suppress(FileNotFoundError), _open_archive(path, kind, version):
        pass


@contextlib.contextmanager
def _open_archive(path: PathLike, kind: str, version: int) -> Iterator[tuple[zipfile.ZipFile, Any]]:
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as members:
                header = json.loads(_content(members, _HEADER))
                if header["kind"] != kind:
                    raise ArchiveError(f"{path} is a {header['kind']}, not a {kind}.")
                if header["version"] > version:
                    raise ArchiveError(
                        f"{path} is a {kind} of format {header['version']}, but this version of "
                        f"probgraph reads formats up to {version}. Upgrade probgraph."
                    )
                yield members, header
        except (ArchiveError, MemoryError):
            raise
        except Exception as error:  # zipfile, json and NumPy raise a dozen types on bad bytes
            raise ArchiveError(f"{path} is damaged, or is not a {kind}: {error}") from error


def _content(members: zipfile.ZipFile, name: str) -> bytes:
    """A member's bytes, which zipfile has compared with their checksum."""
    if members.getinfo(name).compress_type != zipfile.ZIP_STORED:
        raise ValueError(f"{name} is compressed")  # it could be any size once it is expanded
    return members.read(name)


def _array(members: zipfile.ZipFile, name: str) -> np.ndarray:
    content = io.BytesIO(_content(members, f"{name}.npy"))
    return np.lib.format.read_array(content, allow_pickle=False)
