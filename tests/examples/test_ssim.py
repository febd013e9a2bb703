import numpy as np
import pytest
from numpy.testing import assert_allclose
from skimage.metrics import structural_similarity

import probgraph as pg
from examples import ssim


def reference(x, y, full=False):
    return structural_similarity(
        x, y, data_range=1, gaussian_weights=True, sigma=1.5, use_sample_covariance=False, full=full
    )


def test_value_and_gradient_are_those_of_scikit_image():
    original, noise, direction = np.random.default_rng(0).uniform(size=(3, 19, 26))
    image, y = 0.6 * original + 0.3 * noise, pg.matrix("y")
    score = ssim.ssim(original, y)
    value, gradient = pg.function([y], [score, pg.grad(score, y)])(image)
    assert_allclose(value, reference(original, image), rtol=1e-12)
    up, down = (reference(original, image + h * direction) for h in (1e-5, -1e-5))
    assert_allclose(np.vdot(gradient, direction), (up - down) / 2e-5, rtol=1e-7)


@pytest.mark.slow
def test_the_search_moves_the_score_both_ways_at_one_squared_error():
    original = ssim.scene(32)
    found = ssim.compete(original, 0.1)
    for image, score in found.values():
        assert_allclose(np.mean((image - original) ** 2), 0.01, rtol=1e-12)
        assert_allclose(image, np.clip(image, 0, 1), atol=0.01)  # or the picture would mislead
        assert_allclose(score, reference(original, image, full=True)[1].mean(), rtol=1e-10)
    # The simplest change that keeps every structure is one of brightness.
    assert found["Best"][1] > reference(original, original + 0.1, full=True)[1].mean()
    assert found["Worst"][1] < found["Noisy"][1] - 0.1
