"""Every format that probgraph writes has a fixture, for each version that it has had."""

import importlib
import json
import re
import zipfile

from probgraph.inference.mcmc.samplers import THREADED_SAMPLERS
from probgraph.inference.mcmc.settings import SAMPLERS
from tests.blocks import ROOT

TESTS = ROOT / "tests"
RECORDS = "run.json", "sweep.json", "job.json"


def headers():
    for path in TESTS.rglob("*.npz"):
        with zipfile.ZipFile(path) as members:
            if "header.json" in members.namelist():
                yield json.loads(members.read("header.json"))


def versions_in_the_source():
    """A module that defines a format has a constant VERSION, and a KIND if it is an archive."""
    for path in (ROOT / "probgraph").rglob("*.py"):
        if re.search(r"^[\w, ]*VERSION\b[\w, :]* =", path.read_text("utf-8"), re.MULTILINE):
            module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
            names = {name.lstrip("_"): x for name, x in vars(module).items()}
            is_run = module.__name__ == "probgraph.experiments.tasks.runs"
            yield from (
                (kind, names["VERSION"]) for kind in (RECORDS if is_run else [names["KIND"]])
            )


def test_every_version_of_every_format_has_a_fixture():
    kept = {(x["kind"], x["version"]) for x in headers()}
    kept |= {
        (x.name, json.loads(x.read_bytes())["format"]) for k in RECORDS for x in TESTS.rglob(k)
    }
    written = {(kind, k + 1) for kind, latest in versions_in_the_source() for k in range(latest)}
    assert kept == written, "Keep a file of the new version, and list it in docs/compatibility.md."


def test_every_sampler_has_a_checkpoint():
    kept = {x["metadata"]["settings"]["sampler"] for x in headers() if "sampler" in x["kind"]}
    # NumPyro's sampler takes no checkpoint.
    vectorized = {f"vectorized {x}" for x in SAMPLERS if x not in ("slice", "tempering", "numpyro")}
    assert kept == set(THREADED_SAMPLERS) | vectorized | {"nested", "particle_mcmc", "tempering"}


def test_no_fixture_names_a_folder_of_its_maker():
    files = [x for x in TESTS.rglob("*") if x.suffix in (".npz", ".nc", ".json", ".yaml")]
    assert files
    assert [x for x in files if re.search(rb"/(home|root|tmp|Users|work)/", x.read_bytes())] == []
