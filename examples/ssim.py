"""Good and bad images at one squared error: `python examples/ssim.py` draws `ssim.png`.

The structural similarity of two images is the mean, over Gaussian windows, of

    (2 mean_x mean_y + c1) (2 cov_xy + c2) / ((mean_x² + mean_y² + c1) (var_x + var_y + c2))

(Wang et al. 2004, "Image quality assessment: from error visibility to structural similarity").
Following its gradient up and down, among images equally far from the original, shows how little the
squared error says of what is seen (Wang and Simoncelli 2008, the "MAD competition").
"""

import numpy as np
from scipy.optimize import minimize

import probgraph as pg

SIGMA, RADIUS = 1.5, 5


def blur(image):
    """Gaussian means of the windows that fit: down the columns, then along the rows."""
    window = pg.nn.softmax(-0.5 * (np.arange(-RADIUS, RADIUS + 1) / SIGMA) ** 2)
    return pg.convolve(pg.convolve(image, window[:, None], "valid"), window[None, :], "valid")


def ssim(x, y, c1=0.01**2, c2=0.03**2):
    """For (rows, columns) images whose black is 0 and whose white is 1."""
    mean_x, mean_y = blur(x), blur(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    covariance, variances = blur(x * y) - product, blur(x**2 + y**2) - squares
    return pg.mean((2 * product + c1) / (squares + c1) * (2 * covariance + c2) / (variances + c2))


def compete(original, error, steps=200, seed=0):
    """A noisy image, and the best and worst found from it, with SSIMs. All have RMS `error`."""
    direction, sign = pg.vector("direction"), pg.scalar("sign")
    change = error * direction / pg.sqrt(pg.mean(direction**2))
    image = original + change.reshape(original.shape)
    # Without a margin few windows would reach the edges, and the best image would hide there.
    score = ssim(*(pg.pad(x, RADIUS, "symmetric") for x in (original, image)))
    # Nor may it hide the error in a few pixels that are darker than black or lighter than white.
    cost = sign * score + pg.sum((image - pg.clip(image, 0, 1)) ** 2)
    objective = pg.function([direction, sign], [cost, pg.grad(cost, direction)])
    show = pg.function([direction], [image, score])

    noise = np.random.default_rng(seed).normal(1, 1, original.size)  # too bright, and grainy
    found = {"Noisy": show(noise)}
    options = {"maxiter": steps, "gtol": 0}
    for name, way in {"Best": -1.0, "Worst": 1.0}.items():
        search = minimize(objective, noise, args=way, jac=True, method="L-BFGS-B", options=options)
        found[name] = show(search.x)
    return found


def scene(side):
    """Rings that grow finer, in a disc on a ramp."""
    y, x = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    return np.where(x**2 + y**2 < 0.5, 0.5 + 0.2 * np.cos(38 * (x**2 + y**2)), 0.5 + 0.2 * x)


def main(side=96, error=0.1):
    from matplotlib import pyplot

    original = scene(side)
    panels = {"Original": (original, 1.0), **compete(original, error)}
    figure, axes = pyplot.subplots(1, 4, figsize=(8, 2.3), layout="constrained")
    for ax, (name, (image, score)) in zip(axes, panels.items()):
        print(title := f"{name}: SSIM {score:.2f}")
        ax.imshow(image, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        ax.set(title=title, xticks=[], yticks=[])
    figure.savefig("ssim.png", dpi=100)


if __name__ == "__main__":
    main()
