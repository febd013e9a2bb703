"""A restricted Boltzmann machine learns bars and stripes: `python examples/rbm.py`.

Binary visible units v and hidden units h have p(v, h) proportional to exp(v'Wh + a'v + b'h). Given
one layer the other's units are independent, so a sweep of Gibbs sampling is two draws, and a chain
is a scan. Training lowers the free energy of the data and raises that of chains which persist from
one update to the next (Tieleman 2008, "Training restricted Boltzmann machines using approximations
to the likelihood gradient").
"""

import itertools

import numpy as np

import probgraph as pg
from probgraph import distributions as dist

SIDE, HIDDEN, CHAINS = 4, 32, 100


def gibbs_chain(start, machine, sweeps, rng):
    """The visible units after each sweep: (chains, visible) -> (sweeps, chains, visible)."""
    w, a, b = machine

    def sweep(v):
        h = rng.draw(dist.Bernoulli(logits=v @ w + b))
        return rng.draw(dist.Bernoulli(logits=h @ w.T + a))

    return pg.scan(sweep, outputs_info=start, n_steps=sweeps, return_updates=False)


def free_energy(v, machine):
    """-log p(v), up to a constant: the hidden units are summed out."""
    w, a, b = machine
    return -v @ a - pg.softplus(v @ w + b).sum(-1)


def bars_and_stripes(side):
    """Every square image whose rows, or whose columns, are all alike: (images, side²)."""
    lines = np.array(list(itertools.product([0, 1], repeat=side)))
    return np.unique(np.vstack([np.tile(lines, side), np.repeat(lines, side, axis=1)]), axis=0)


def train(data, updates=4000, seed=0):
    """The weights and the two layers' biases."""
    visible = data.shape[1]
    weights = np.random.default_rng(seed).normal(0, 0.1, (visible, HIDDEN))
    machine = [pg.shared(x) for x in (weights, np.zeros(visible), np.zeros(HIDDEN))]
    chains, rate = pg.shared(np.zeros((CHAINS, visible), int)), pg.scalar("rate")

    samples = gibbs_chain(chains, machine, 5, pg.RandomStream(seed))[-1]
    gap = free_energy(data, machine).mean() - free_energy(samples, machine).mean()
    descent = {x: x - rate * slope for x, slope in zip(machine, pg.grad(gap, machine))}
    update = pg.function([rate], gap, updates={**descent, chains: samples})
    for size in np.linspace(1, 0, updates):
        update(size)
    return [x.get_value() for x in machine]


def main():
    data, rng = bars_and_stripes(SIDE), pg.RandomStream(seed=1)
    noise = rng.integers(0, 2, size=(1000, SIDE**2))
    samples = gibbs_chain(noise, train(data), 200, rng)[-1].eval()

    for row in samples[:8].reshape(8, SIDE, SIDE).swapaxes(0, 1):
        print("   ".join("".join(".#"[pixel] for pixel in line) for line in row))
    share = (samples[:, None] == data).all(-1).any(-1).mean()
    chance = len(data) / 2 ** data.shape[1]
    print(f"{share:.0%} of chains end on bars or stripes, where {chance:.2%} would by chance.")


if __name__ == "__main__":
    main()
