"""A report as a reader gets it, and fits whose posteriors are exact."""

from html.parser import HTMLParser

import numpy as np

import probgraph as pg
from probgraph import distributions as dist
from probgraph.inference.results.inference_data import to_arviz


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = "".join(self.texts)
        self.images = [attrs for tag, attrs in self.tags if tag == "img"]

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def shows(self, *phrases):
        return all(any(x in each["alt"] for each in self.images) for x in phrases)


def result_of(model, posterior, stats=None, dims=None):
    groups = {"posterior": posterior, "sample_stats": stats}
    return to_arviz(groups, dims=dims, coords=model.coords)


def normal_mean(y, scale=10.0, chains=4):
    m = pg.Model()
    m.observe("y", dist.Normal(m.latent("mu", dist.Normal(0, scale)), 1), y)
    precision = np.isfinite(y).sum() + scale**-2
    draws = np.random.default_rng(0).normal(
        np.nansum(y) / precision, precision**-0.5, (chains, 600)
    )
    return m, result_of(m, {"mu": draws})
