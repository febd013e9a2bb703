import os

import pytest
import xarray as xr

from tests.blocks import run_by


@pytest.mark.slow(optimised=False)
def test_the_manuals_program_runs_as_two_tasks_of_slurm(start):
    job = {
        "SLURM_JOB_ID": str(os.getpid()),
        "SLURM_NTASKS": "2",
        "SLURM_STEP_NODELIST": "localhost",
    }
    code = run_by(__file__)
    leader, other = (
        start(i, "-c", code, **job, SLURM_PROCID=str(i), SLURM_LOCALID=str(i)) for i in (0, 1)
    )
    assert (leader.status(), other.status()) == (0, 0), leader.output + other.output
    assert list(other.folder.iterdir()) == []
    with xr.open_dataset(leader.folder / "posterior.nc", group="posterior") as found:
        assert abs(found["mu"].mean() - 3) < 4 / 1000**0.5  # the data's own error
