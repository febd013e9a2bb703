"""The Abelian sandpile: `python examples/sandpile.py` draws `sandpile.png`.

A site with four grains or more topples, giving one to each neighbour, and grains that pass the edge
are lost (Bak, Tang and Wiesenfeld 1987, "Self-organized criticality"). The order of topplings does
not matter (Dhar 1990), so every site can make all of its own at once: a convolution with the
Laplacian, repeated until the pile is stable.
"""

import numpy as np

import probgraph as pg

LAPLACIAN = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]])


def stabilise(grains):
    """The stable pile, and how often each site toppled. All are integer (rows, columns)."""

    def is_unstable(state):
        pile, _ = state
        return pg.any(pile >= 4)

    def topple(state):
        pile, total = state
        topplings = pile // 4
        return pile + pg.convolve(topplings, LAPLACIAN, "same"), total + topplings

    return pg.while_loop(is_unstable, topple, (grains, pg.zeros_like(grains)))


def identity(shape):
    """The zero of the sandpile group: added to any recurrent pile, it topples back to that pile."""
    sixes = pg.full(shape, 6)
    stable, _ = stabilise(sixes)
    return stabilise(sixes - stable)[0]


def main(side=101, grains=2**14):
    from matplotlib import pyplot

    heap = pg.zeros((side, side), int).at[side // 2, side // 2].set(grains)
    (pile, topplings), zero = pg.function([], [stabilise(heap), identity((side, side))])()
    print(f"{grains:,} grains on one site come to rest after {topplings.sum():,} topplings.")

    figure, axes = pyplot.subplots(1, 2, figsize=(7, 3.7), layout="constrained")
    for ax, image, title in zip(axes, [pile, zero], [f"{grains:,} grains", "The identity"]):
        ax.imshow(image, cmap="magma", vmin=0, vmax=3, interpolation="nearest")
        ax.set(title=title, xticks=[], yticks=[])
    figure.savefig("sandpile.png", dpi=100)


if __name__ == "__main__":
    main()
