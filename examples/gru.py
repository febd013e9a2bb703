"""A gated recurrent unit learns to repeat its input after a delay: `python examples/gru.py`.

    r = sigmoid(x W_r + h U_r + b_r)          z = sigmoid(x W_z + h U_z + b_z)
    c = tanh(x W_c + (r h) U_c + b_c)         h <- z h + (1 - z) c

(Cho et al. 2014, "Learning phrase representations using RNN encoder-decoder"). The step is written
as the equations read. The loop rules then move the products x W ahead of the loop, and the weights'
gradients after it; the compiled function's `explain()` lists them. The network is trained with
those rules and without, to the same result.
"""

import numpy as np

import probgraph as pg

STEPS, BATCH, FEATURES, WIDTH, DELAY = 20, 16, 4, 24, 2


def initial_params(rng, features=FEATURES, width=WIDTH):
    shapes = {"readout": (width, features)}
    for g in "rzc":
        shapes |= {f"W_{g}": (features, width), f"U_{g}": (width, width), f"b_{g}": (width,)}
    return {name: rng.normal(0, width**-0.5, shape) for name, shape in shapes.items()}


def gru(params, xs):
    """The outputs of a network that starts at rest. Both are (steps, batch, features)."""

    def gate(g, x, h):
        return x @ params[f"W_{g}"] + h @ params[f"U_{g}"] + params[f"b_{g}"]

    def step(x, h):
        r, z = pg.sigmoid(gate("r", x, h)), pg.sigmoid(gate("z", x, h))
        return z * h + (1 - z) * pg.tanh(gate("c", x, r * h))

    rest = pg.zeros((xs.shape[1], params["readout"].shape[0]))
    return pg.scan(step, sequences=xs, outputs_info=rest, return_updates=False) @ params["readout"]


def compile_loss(like, disable_rules=()):
    """A function from params shaped as `like`, and a batch, to the loss and its gradient."""
    params = {name: pg.tensor(name, value.shape) for name, value in like.items()}
    xs = pg.tensor("xs", shape=(None, None, None))
    loss = pg.mean((gru(params, xs)[DELAY:] - xs[:-DELAY]) ** 2)
    return pg.function([params, xs], [loss, pg.grad(loss, params)], disable_rules=disable_rules)


def train(loss_and_gradient, params, updates=600, rate=0.2, seed=0):
    """The losses of gradient descent with momentum, on white noise. Guessing zero scores 1."""
    rng, velocity, losses = np.random.default_rng(seed), dict.fromkeys(params, 0), []
    for _ in range(updates):
        loss, gradient = loss_and_gradient(params, rng.normal(size=(STEPS, BATCH, FEATURES)))
        velocity = {name: 0.9 * velocity[name] - rate * gradient[name] for name in params}
        params = {name: params[name] + velocity[name] for name in params}
        losses.append(loss)
    return np.array(losses)


def main():
    rng = np.random.default_rng(0)
    params, xs, gradients = initial_params(rng), rng.normal(size=(STEPS, BATCH, FEATURES)), []
    for title, disabled in {"With": (), "Without": "loops"}.items():
        loss_and_gradient = compile_loss(params, disabled)
        losses = train(loss_and_gradient, params)
        print(f"{title} the loop rules, the loss falls from {losses[0]:.4f} to {losses[-1]:.8f}.")
        gradients.append(loss_and_gradient(params, xs)[1])
    gap = max(np.abs(gradients[0][name] - gradients[1][name]).max() for name in params)
    print(f"The two gradients differ by at most {gap:.0e}.")


if __name__ == "__main__":
    main()
