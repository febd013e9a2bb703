"""Ebola in Kikwit, 1995, by deterministic SEIR: `EPIDEMICS=folder python examples/ebola.py`.

The folder holds `ebola_kikwit_1995.csv`, from the R package outbreaks (Khan et al. 1999).
"""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import probgraph as pg
from probgraph import distributions as dist
from probgraph import models

POPULATION, CASES, START, CONTROL = 5_364_500, 316, "1995-03-01", "1995-05-09"
SHOWN = ["r0", "latent_period", "infectious_period", "half_life", "initial_infectious"]
SHOWN += ["phi_inv_onsets", "phi_inv_deaths", "peak", "final_size"]


def read(folder):
    """Onsets and deaths by date. A day that was not recorded is missing, not zero."""
    table = pd.read_csv(Path(folder) / "ebola_kikwit_1995.csv", index_col="date", parse_dates=True)
    return table[["onset", "death"]].where(table["reporting"] == 1)


def build(table):
    """The model begins when recording does, with an unknown number already infected."""
    recorded = table[START:]
    return models.seir(
        {
            # Of the 316 cases, 292 have a date of onset and 236 a date of death.
            "onsets": models.Counts(recorded["onset"], reporting=292 / CASES),
            "deaths": models.Counts(recorded["death"], of="removals", reporting=236 / CASES),
        },
        population=POPULATION,
        transmission=models.Decay(CONTROL),
        initial_infectious=dist.LogNormal(0, 1),
        priors={
            "r0": dist.LogNormal(np.log(2), 0.5),
            "latent_period": dist.LogNormal(np.log(9), 0.3),
            "infectious_period": dist.LogNormal(np.log(7), 0.3),
        },
        steps_per_day=2,
    )


def checks(table, replicates):
    """Statistics of the recorded counts, beside their 5%, 50% and 95% points in the replicates."""
    rows = {}
    for name, column in {"onsets": "onset", "deaths": "death"}.items():
        draws = np.concatenate(replicates[f"reported_{name}"].values)
        for label, statistic in {
            "total": lambda x: x.sum(-1),
            "worst day": lambda x: x.max(-1),
            "days with none": lambda x: (x == 0).sum(-1),
        }.items():
            spread = np.quantile(statistic(draws), [0.05, 0.5, 0.95])
            rows[f"{name}: {label}"] = [statistic(table[column][START:].to_numpy()), *spread]
    return pd.DataFrame(rows, index=["observed", "5%", "50%", "95%"]).T


def main():
    from matplotlib import pyplot

    if "EPIDEMICS" not in os.environ:
        sys.exit("Set EPIDEMICS to the folder that holds ebola_kikwit_1995.csv.")
    table = read(os.environ["EPIDEMICS"])
    model = build(table)
    idata = pg.sample(model, seed=1)
    print(pg.summary(idata, SHOWN).round(3).to_string())
    replicates = models.forecast(model, idata, days=0, seed=1)
    print(checks(table, replicates))

    # Three weeks ahead, from what was known three weeks into control.
    early, later = build(table[:"1995-05-30"]), table["1995-05-31":"1995-06-20"]
    ahead = models.forecast(early, pg.sample(early, seed=1), days=len(later), seed=1)
    print(ahead.score({"onsets": later["onset"], "deaths": later["death"]}))

    figure, axes = pyplot.subplots(2, 2, figsize=(11, 6.5), layout="constrained")
    for ax, name in zip(axes.flat, ["reported_onsets", "reported_deaths", "r_t"]):
        replicates.plot(name, ax=ax)
    ahead.plot("reported_onsets", held_out=later["onset"], ax=axes[1, 1])
    figure.savefig("ebola.png", dpi=110)


if __name__ == "__main__":
    main()
