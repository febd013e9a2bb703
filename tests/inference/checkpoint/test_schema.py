"""The keys of a checkpoint: each is required and documented, and none is a Python name."""

import re
from typing import NamedTuple

import numpy as np
import pytest

from probgraph.core.runtime import archive
from probgraph.inference.checkpoint import file
from probgraph.inference.checkpoint.migrations import migrate
from probgraph.inference.checkpoint.schema import Record, join_arrays, split_arrays
from probgraph.inference.mcmc import storage
from probgraph.inference.nested.checkpointing import NESTED
from probgraph.inference.smc.sampling import PARTICLE_MCMC
from probgraph.inference.tempering.storage import TEMPERING
from tests.blocks import ROOT

SCHEMAS = {
    "nuts": storage.HAMILTONIAN,
    "hmc": storage.HAMILTONIAN,
    "slice": storage.SLICE,
    "vectorized": storage.VECTORIZED,
    "particle_mcmc": PARTICLE_MCMC,
    "nested": NESTED,
    "tempering": TEMPERING,
}


def stored_states():
    """The schema and the migrated state of every checkpoint that is kept with the tests."""
    for path in sorted((ROOT / "tests").rglob("*.npz")):
        try:
            arrays, header, version = archive.load(path, kind=file.KIND, version=file.VERSION)
        except archive.ArchiveError:
            continue
        contents = migrate(join_arrays(header, arrays), version)
        yield SCHEMAS[contents["settings"]["sampler"].split()[0]], contents["state"]


def records(schema, stored):
    """Each dict within `stored` that a `Record` describes."""
    if isinstance(stored, list) and hasattr(schema, "item"):
        for item in stored[:1]:
            yield from records(schema.item, item)
    elif isinstance(stored, dict) and hasattr(schema, "item"):
        yield from records(schema.item, stored)
    elif isinstance(schema, Record):
        yield stored
        for key, (_, part) in schema.keys.items():
            yield from records(part, stored[key])


def test_every_stored_state_is_read_whole():
    states = list(stored_states())
    assert {schema for schema, _ in states} == set(SCHEMAS.values())
    for schema, state in states:
        np.testing.assert_equal(schema.encode(schema.decode(state)), state)


def test_every_missing_key_is_an_error():
    for schema, state in stored_states():
        for record in records(schema, state):
            for key in list(record):
                value = record.pop(key)
                with pytest.raises(KeyError, match=key):
                    schema.decode(state)
                record[key] = value


def test_a_nested_run_of_version_1_goes_on_in_its_importance_stage():
    (path,) = (ROOT / "tests").rglob("v1/nested-early.npz")
    arrays, header, version = archive.load(path, kind=file.KIND, version=file.VERSION)
    contents = join_arrays(header, arrays)
    contents["state"]["latest"]["progress"]["stage"] = "sharpen"
    assert NESTED.decode(migrate(contents, version)["state"]).latest.state.stage == "importance"


class Renamed(NamedTuple):
    step_size: float = 1.0
    count: int = 0


def test_a_renamed_field_keeps_its_key():
    schema = Record(Renamed, step="step_size", draws="count")
    assert schema.decode({"step": 0.25, "draws": 3}) == Renamed(0.25, 3)
    assert schema.encode(Renamed(0.25, 3)) == {"step": 0.25, "draws": 3}


def test_a_field_or_a_record_without_a_key_is_refused():
    with pytest.raises(TypeError, match=r"differ in .'count'"):
        Record(Renamed, step="step_size")
    with pytest.raises(TypeError, match="has no schema"):
        split_arrays({"state": Renamed()})


def test_every_key_is_documented():
    def keys(schema):
        for key, (_, part) in getattr(schema, "keys", {}).items():
            yield from (key, *keys(part))
        yield from keys(schema.item) if hasattr(schema, "item") else ()

    page = (ROOT / "docs/inference/checkpoints.md").read_text("utf-8")
    documented = set(re.findall(r"`(\w+)`", page.partition("## Format")[2]))
    assert {key for schema in SCHEMAS.values() for key in keys(schema)} <= documented
