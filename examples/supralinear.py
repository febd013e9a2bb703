"""A stabilised supralinear network: `python examples/supralinear.py` draws `supralinear.png`.

Excitatory and inhibitory units lie on a ring of preferred orientations, and their rates follow

    tau dr/dt = -r + k max(W r + contrast h, 0)²

(Rubin, Van Hooser and Miller 2015, "The stabilized supralinear network"). Each unit is supralinear,
yet inhibition makes the network sublinear at high contrast. The steady state is a fixed point of
Euler's step, and is differentiated as one, with no step stored.
"""

import numpy as np

import probgraph as pg

PAIRS, GAIN = 30, 0.04
TAU = np.array([[20.0], [10.0]])  # ms: excitatory, inhibitory
COUPLING = np.array([[0.044, -0.023], [0.042, -0.018]])  # to, from; for one pair per degree
ANGLES = np.linspace(-90, 90, PAIRS, endpoint=False)
CENTRE = PAIRS // 2  # the pair that prefers the stimulus


def tuning(difference, width):
    """A Gaussian in the distance between two orientations, in degrees."""
    return np.exp(-0.5 * (((difference + 90) % 180 - 90) / width) ** 2)


def steady_state(contrast, coupling, dt=1.0):
    """The rates in Hz, (2, pairs), that the network settles to from rest."""
    spread = tuning(ANGLES[:, None] - ANGLES, 32) * 180 / PAIRS

    def step(rates):
        drive = coupling @ rates @ spread + contrast * tuning(ANGLES, 30)
        return rates + dt / TAU * (GAIN * pg.nn.relu(drive) ** 2 - rates)

    return pg.fixed_point(step, np.zeros((2, PAIRS)), max_steps=10_000)


def compile_responses():
    """(contrasts, coupling) -> the rates, and the gradients of the centre's excitatory rate."""
    contrast, contrasts = pg.scalar("contrast"), pg.vector("contrasts")
    coupling = pg.matrix("coupling")
    rates = steady_state(contrast, coupling)
    slopes = pg.grad(rates[0, CENTRE], [contrast, coupling])
    return pg.function([contrasts, coupling], pg.vectorize([rates, *slopes], {contrast: contrasts}))


def main():
    from matplotlib import pyplot

    contrasts = np.geomspace(0.5, 100, 40)
    rates, by_contrast, by_coupling = compile_responses()(contrasts, COUPLING)
    centre = rates[:, :, CENTRE]
    exponent = by_contrast * contrasts / centre[:, 0]
    print(f"The rate grows as contrast^{exponent[0]:.2f} at first and ^{exponent[-1]:.2f} at last.")
    print("Its gradient in the coupling at full contrast:", by_coupling[-1].round(), sep="\n")

    figure, (left, right) = pyplot.subplots(1, 2, figsize=(7.5, 3), layout="constrained")
    left.plot(contrasts, centre, label=["excitatory", "inhibitory"])
    left.set(xlabel="contrast", ylabel="rate (Hz)")
    left.legend()
    right.semilogx(contrasts, exponent)
    right.axhline(1, color="gray", linestyle=":")
    right.set(xlabel="contrast", ylabel="d log rate / d log contrast")
    figure.savefig("supralinear.png", dpi=100)


if __name__ == "__main__":
    main()
