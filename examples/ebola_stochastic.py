"""Ebola in Kikwit, 1995, by stochastic SEIR and particle MCMC.

Run `EPIDEMICS=folder python examples/ebola_stochastic.py`.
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
from probgraph.models import Tally, stochastic_seir

POPULATION, CASES, CONTROL = 5_364_500, 316, "1995-05-09"
SHOWN = ["r0", "latent_period", "infectious_period", "half_life"]
SHOWN += ["reporting_onsets", "reporting_deaths", "peak", "final_size"]
STATISTICS = {
    "total": lambda x: x.sum(-1),
    "worst day": lambda x: x.max(-1),
    "days with none": lambda x: (x == 0).sum(-1),
    "days from first to last": lambda x: (
        x.shape[-1] - (x > 0).argmax(-1) - (x[..., ::-1] > 0).argmax(-1)
    ),
}


def read(folder):
    """Onsets and deaths by date. A day that was not recorded is missing, not zero."""
    table = pd.read_csv(Path(folder) / "ebola_kikwit_1995.csv", index_col="date", parse_dates=True)
    return table[["onset", "death"]].where(table["reporting"] == 1)


def build(table):
    """The model begins the day after the first case fell ill, and nothing is seen for 53 days."""
    later = table[1:]
    model = stochastic_seir(
        {
            "onsets": Tally(later["onset"], reporting=dist.Beta(18, 2)),
            "deaths": Tally(later["death"], of="removals", reporting=dist.Beta(6, 2)),
        },
        population=POPULATION,
        transmission=models.Decay(CONTROL),
        initial_infectious=1,
        priors={
            "r0": dist.LogNormal(np.log(2), 0.5),
            "latent_period": dist.LogNormal(np.log(9), 0.3),
            "infectious_period": dist.LogNormal(np.log(7), 0.3),
        },
    )
    # The total is known, though 24 dates of onset and 80 of removal are not. It is given a little
    # slack, since few particles would end on it exactly.
    total = np.append(np.full(len(later) - 1, np.nan), CASES)
    model.observe("cases", dist.Normal(POPULATION - model["susceptible"], 2), total, dims="day")
    return model


def checks(model, idata):
    """The recorded counts, beside new outbreaks from the posterior's parameters.

    Most of those die out unseen. The comparison is with the ones that reach 100 cases.
    """
    names = ["final_size", "reported_onsets", "reported_deaths"]
    new = pg.sample_predictive(model, idata, redraw="state", var_names=names, seed=1)
    draws = {name: np.concatenate(new["posterior_predictive"][name].values) for name in names}
    is_large = draws["final_size"] >= 100
    print(f"{is_large.mean():.0%} of new outbreaks reach 100 cases.")
    rows = {}
    for name in "onsets", "deaths":
        counts = idata["observed_data"][f"reported_{name}"].values
        seen = ~np.isnan(counts)
        for label, statistic in STATISTICS.items():
            spread = np.quantile(
                statistic(draws[f"reported_{name}"][is_large][:, seen]), [0.05, 0.5, 0.95]
            )
            rows[f"{name}: {label}"] = [statistic(counts[seen]), *spread]
    return pd.DataFrame(rows, index=["observed", "5%", "50%", "95%"]).T


def next_day_coverage(idata):
    """How often a count lies in its 90% interval, given the smoothed sizes of the day before."""
    posterior, rng, shares = idata["posterior"], np.random.default_rng(1), {}
    sources = [
        ("onsets", "exposed", "latent_period"),
        ("deaths", "infectious", "infectious_period"),
    ]
    for name, source, period in sources:
        prob = -np.expm1(-1 / posterior[period]) * posterior[f"reporting_{name}"]
        counts = idata["observed_data"][f"reported_{name}"].values[1:]
        replicates = rng.binomial(posterior[source].values[..., :-1], prob.values[..., None])
        low, high = np.quantile(replicates, [0.05, 0.95], axis=(0, 1))
        shares[name] = ((low <= counts) & (counts <= high))[~np.isnan(counts)].mean()
    return pd.Series(shares)


def main():
    from matplotlib import pyplot

    if "EPIDEMICS" not in os.environ:
        sys.exit("Set EPIDEMICS to the folder that holds ebola_kikwit_1995.csv.")
    model = build(read(os.environ["EPIDEMICS"]))
    idata = pg.particle_mcmc(model, seed=1)
    print({name: idata.attrs[name] for name in ("particles", "thin", "log_likelihood_sd")})
    print(pg.summary(idata, SHOWN).round(3).to_string())
    print(checks(model, idata), next_day_coverage(idata).round(2), sep="\n")

    smoothed = models.forecast(model, idata, days=0, seed=1)
    figure, axes = pyplot.subplots(2, 2, figsize=(11, 6.5), layout="constrained")
    for ax, name in zip(axes.flat, ["infections", "exposed", "infectious", "r_t"]):
        smoothed.plot(name, ax=ax)
    figure.savefig("ebola_stochastic.png", dpi=110)


if __name__ == "__main__":
    main()
