"""Random linear mixed models, each in some spelling, with the dense matrices that define it."""

from typing import NamedTuple

import numpy as np

import probgraph as pg
from probgraph import distributions as dist

KINDS = "groups", "nested", "slopes", "walk", "spline", "icar", "process"


class Effect(NamedTuple):
    """A latent that is `mean + root(θ) @ noise`, and adds `design(θ) @ latent` to the rows."""

    name: str
    root: object
    design: object
    parent: str | None = None  # a scalar latent that is its mean


class Design:
    """A model with latents `s0`, `s1`, ... for the scales and `sigma`, and its dense algebra."""

    def __init__(self, seed, kinds=None, rows=None, likelihood=None):
        self.rng = rng = np.random.default_rng(seed)
        self.model, self.effects, self.scales = pg.Model(), [], []
        self.rows = rows = rows or int(rng.integers(30, 70))
        x = np.column_stack([np.ones(rows), rng.normal(size=rows)])
        mean = x @ self.model.latent("b", dist.Normal(0, 3), shape=2)
        self.effects.append(Effect("b", lambda _: 3 * np.eye(2), lambda _: x))
        for kind in kinds or rng.choice(KINDS, rng.integers(1, 4)):
            self.scales.append(name := f"s{len(self.scales)}")
            mean = mean + getattr(self, kind)(name, self.model.latent(name, dist.LogNormal(0, 1)))
        self.y, sigma = rng.normal(1, 2, rows), self.model.latent("sigma", dist.LogNormal(0, 1))
        if likelihood is not None:
            self.model.observe("y", *likelihood(mean, sigma, self.y))
            return
        self.y[rng.random(rows) < rng.choice([0, 0.2])] = np.nan
        weights, errors = rng.uniform(0.2, 5, (2, rows))
        self.noise = [
            lambda s, xp: s + 0 * weights if xp is np else s,
            lambda s, xp: s / np.sqrt(weights),
            lambda s, xp: xp.sqrt(s**2 + errors**2),
        ][rng.integers(3)]
        self.model.observe("y", dist.Normal(mean, self.noise(sigma, pg)), self.y)

    def _index(self, levels):
        """Some levels have no rows."""
        return self.rng.choice(self.rng.permutation(levels)[: max(levels - 2, 2)], self.rows)

    def _normal(self, name, scale, size, design):
        """Independent effects, centred or not."""
        z, way = f"z_{name}", self.rng.integers(4)
        if way == 0:
            self.effects.append(Effect(z, lambda _: np.eye(size), lambda t: t[name] * design))
            return scale * self.model.latent(z, dist.Normal(0, 1), shape=size)
        parent, mean = None, 0.0
        if way == 1:
            mean = self.model.latent(parent := f"mu_{name}", dist.Normal(0, 2))
            self.effects.append(
                Effect(parent, lambda _: 2 * np.eye(1), lambda _: np.zeros((self.rows, 1)))
            )
        self.effects.append(Effect(z, lambda t: t[name] * np.eye(size), lambda _: design, parent))
        if way == 2:
            x = self.model.latent(z, dist.Flat(), shape=size)
            self.model.factor(f"prior_{name}", dist.Normal(0, scale).log_prob(x))
            return x
        return self.model.latent(z, dist.Normal(mean, scale), shape=size)

    def groups(self, name, scale):
        index = self._index(levels := int(self.rng.choice([5, 12, 40])))
        one_hot = np.eye(levels)[index]
        effects = self._normal(name, scale, levels, one_hot)
        return effects[index] if self.rng.random() < 0.7 else one_hot @ effects

    def nested(self, name, scale):
        index, parents = self._index(36), self.rng.integers(6, size=36)
        upper = self._normal(name, scale, 6, np.eye(6)[parents[index]])
        lower = self.model.latent(f"low_{name}", dist.Normal(0, 0.7), shape=36)
        self.effects.append(
            Effect(f"low_{name}", lambda _: 0.7 * np.eye(36), lambda _: np.eye(36)[index])
        )
        return (upper[parents] + lower)[index]

    def slopes(self, name, scale):
        index, t = (
            self._index(levels := int(self.rng.choice([4, 34]))),
            self.rng.normal(size=self.rows),
        )
        design = np.einsum("ng,nk->ngk", np.eye(levels)[index], np.c_[1 + 0 * t, t]).reshape(
            self.rows, -1
        )
        unit, z = np.array([[1, 0], [0.6, 0.8]]), f"z_{name}"

        def root(theta):
            return np.kron(np.eye(levels), theta[name] * unit)

        if self.rng.random() < 0.5:
            prior = dist.MultivariateNormal(np.zeros(2), scale_tril=scale * unit)
            u = self.model.latent(z, prior, shape=(levels, 2))
            self.effects.append(Effect(z, root, lambda _: design))
        else:
            u = self.model.latent(z, dist.Normal(0, 1), shape=(levels, 2)) @ (scale * unit).T
            self.effects.append(Effect(z, lambda _: np.eye(2 * levels), lambda x: design @ root(x)))
        return u[index, 0] + u[index, 1] * t

    def walk(self, name, scale):
        index, z, way = self._index(n := 20), f"z_{name}", self.rng.integers(5)
        lower, rows, gaps = np.tril(np.ones((n, n))), np.eye(n)[index], self.rng.uniform(0.5, 2, n)
        if way == 0:
            self.effects.append(Effect(z, lambda t: t[name] * lower, lambda _: rows))
            return self.model.latent(z, dist.GaussianRandomWalk(scale, n))[index]
        steps = self.model.latent(z, dist.Normal(0, 1), shape=n)
        if way == 1:
            path, matrix = pg.cumsum(scale * gaps * steps), lower * gaps
        elif way == 2:
            path, matrix = scale * pg.cumsum(pg.cumsum(steps)), lower @ lower
        elif way == 3:
            path, matrix = (
                pg.cumsum(pg.concatenate([pg.zeros(1), scale * steps]))[:-1],
                lower - np.eye(n),
            )
        else:
            _, path = pg.loop(lambda x, e: (0.8 * x + scale * e,) * 2, pg.zeros(()), steps)
            matrix = lower * 0.8 ** np.subtract.outer(np.arange(n), np.arange(n))
        self.effects.append(Effect(z, lambda _: np.eye(n), lambda t: t[name] * rows @ matrix))
        return path[index]

    def spline(self, name, scale):
        size = int(self.rng.choice([6, 200]))
        basis = self.rng.normal(size=(self.rows, size)) / np.sqrt(size)
        return basis @ self._normal(name, scale, size, basis)

    def icar(self, name, scale):
        side, z = 9, f"z_{name}"
        index, cells = self._index(side**2), np.arange(side**2).reshape(side, side)
        i, j = (
            np.r_[cells[1:].ravel(), cells[:, 1:].ravel()],
            np.r_[cells[:-1].ravel(), cells[:, :-1].ravel()],
        )
        differences = np.eye(side**2)[i] - np.eye(side**2)[j]
        precision = differences.T @ differences + 0.25
        root, phi = (
            np.linalg.cholesky(np.linalg.inv(precision)),
            self.model.latent(z, dist.Flat(), shape=side**2),
        )
        constant = np.linalg.slogdet(precision / (2 * np.pi))[1] / 2
        self.model.factor(
            f"prior_{name}", constant - pg.sum((phi[i] - phi[j]) ** 2) / 2 - pg.sum(phi) ** 2 / 8
        )
        self.effects.append(Effect(z, lambda _: root, lambda t: t[name] * np.eye(side**2)[index]))
        return scale * phi[index]

    def process(self, name, scale):
        index, t, z = self._index(15), self.rng.uniform(0, 5, 15), f"z_{name}"
        kernel = np.exp(-np.abs(t - t[:, None]))
        root, rows = np.linalg.cholesky(kernel), np.eye(15)[index]
        if self.rng.random() < 0.5:
            self.effects.append(Effect(z, lambda x: x[name] * root, lambda _: rows))
            return self.model.latent(z, dist.MultivariateNormal(0, scale**2 * kernel))[index]
        self.effects.append(Effect(z, lambda _: np.eye(15), lambda x: x[name] * rows @ root))
        return (
            pg.linalg.cholesky(scale**2 * kernel)
            @ self.model.latent(z, dist.Normal(0, 1), shape=15)
        )[index]

    def exact(self, theta):
        """log p(y | θ), and the mean and a root of the covariance of the effects, end to end.

        By the QR factorisation of [U; I], which squares no condition number.
        """
        sizes = [len(x.root(theta)) for x in self.effects]
        spans = {
            x.name: slice(end - n, end) for x, n, end in zip(self.effects, sizes, np.cumsum(sizes))
        }
        root = np.zeros((sum(sizes), sum(sizes)))
        for x in self.effects:
            root[spans[x.name]] = root[spans[x.parent]] if x.parent else 0
            root[spans[x.name], spans[x.name]] = x.root(theta)
        seen, noise = ~np.isnan(self.y), self.noise(theta["sigma"], np)
        scaled = (np.hstack([x.design(theta) for x in self.effects]) @ root / noise[:, None])[seen]
        stacked = np.vstack([scaled, np.eye(len(root))])
        target = np.append((self.y / noise)[seen], np.zeros(len(root)))
        r = np.linalg.qr(np.column_stack([stacked, target]), mode="r")
        log_likelihood = -np.log(np.abs(np.diag(r)[:-1])).sum() - r[-1, -1] ** 2 / 2
        log_likelihood -= np.log(np.sqrt(2 * np.pi) * noise[seen]).sum()
        spread = root @ np.linalg.inv(r[:-1, :-1])
        return log_likelihood, spread @ r[:-1, -1], spread
