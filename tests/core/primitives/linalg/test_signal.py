"""Convolution, against NumPy and SciPy."""

import numpy as np
import pytest
from scipy import signal

import probgraph as pg


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_images_of_large_whole_numbers_are_convolved_exactly(mode):
    rng, image = np.random.default_rng(0), pg.matrix("image", "int32")
    pixels, kernel = (
        rng.integers(2**26, size=(5, 6), dtype="int32"),
        np.int32([[1, 2, -3], [4, 0, 1]]),
    )
    found = pg.convolve(image, kernel, mode).eval({image: pixels})
    np.testing.assert_array_equal(
        found, signal.convolve(pixels, kernel, mode, "direct"), strict=True
    )
    with pytest.raises(pg.ShapeError, match="equally many axes"):
        pg.convolve(image, kernel[0], mode)


def test_a_kernel_may_overhang_an_image_unless_the_mode_is_valid():
    image, kernel = np.arange(10.0).reshape(2, 5), np.arange(8.0).reshape(4, 2)
    found = pg.convolve(image, kernel, "same").eval()
    np.testing.assert_array_equal(found, signal.convolve(image, kernel, "same", "direct"))
    with pytest.raises(ValueError, match="must fit inside"):
        pg.convolve(image, kernel, "valid").eval()


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("shapes", [[(2,), (5,)], [(2, 3), (4, 4)]], ids=str)
def test_the_second_array_of_a_convolution_may_be_the_larger(shapes, mode):
    a, v = (np.random.default_rng(0).normal(size=shape) for shape in shapes)
    expected = (np.convolve if a.ndim == 1 else signal.convolve)(a, v, mode)
    x, w = (pg.tensor(name, [None] * a.ndim) for name in "xw")
    for found in pg.convolve(a, v, mode).eval(), pg.convolve(x, w, mode).eval({x: a, w: v}):
        np.testing.assert_allclose(found, expected, atol=1e-14, strict=True)


def test_integers_are_convolved_as_in_numpy_or_refused():
    small, x = np.int8([100, -100, 7]), pg.vector("x", "int64")
    np.testing.assert_array_equal(pg.convolve(small, small).eval(), np.convolve(small, small))
    with pytest.raises(ValueError, match="too large to convolve exactly"):
        pg.convolve(x, [1, 1]).eval({x: [2**53, 1]})
    with pytest.raises(ValueError, match="not empty"):
        pg.convolve([1, 1], x).eval({x: np.zeros(0, int)})


@pytest.mark.parametrize("mode", ["full", "same"])
def test_a_convolution_has_numpys_pattern_of_nan_and_infinity(mode):
    x, w, rng = pg.vector("x"), pg.vector("w"), np.random.default_rng(0)
    f = pg.function([x, w], pg.convolve(x, w, mode))
    for _ in range(200):
        both = rng.integers(-2, 3, 11).astype(float)
        both[rng.integers(11, size=2)] = rng.choice([np.nan, np.inf, -np.inf, 1], 2)
        a, v = both[:4], both[4:]
        np.testing.assert_array_equal(f(a, v), np.convolve(a, v, mode))


def test_a_nan_stays_within_its_group_and_off_the_padding():
    x, w = np.ones((1, 2, 4)), np.ones((2, 1, 3))
    x[0, 0, 0], w[1, 0, 0] = np.nan, np.inf
    found = pg.nn.correlate(x, w, "full", groups=2).eval()[0]
    expected = [np.correlate(x[0, i], w[i, 0], "full") for i in (0, 1)]
    np.testing.assert_array_equal(found, expected)
