"""Every array function, with its reference and some arguments.

A row is code that runs once with `xp` as probgraph and once as NumPy and SciPy. Its free names
are the arrays below.
"""

import types

import numpy as np
import scipy.linalg
import scipy.signal
import scipy.special

_rng = np.random.default_rng(0)
_root = _rng.normal(size=(2, 3, 3))
ARRAYS = {
    "s": np.array(0.7),
    "v": _rng.normal(size=4),
    "w": _rng.normal(size=4),
    "p": _rng.uniform(0.1, 0.9, size=4),
    "q": _rng.uniform(1.2, 4.0, size=4),
    "m": _rng.normal(size=(3, 4)),
    "n": _rng.normal(size=(4, 5)),
    "t": _rng.normal(size=(2, 3, 4)),
    "a": _rng.normal(size=(2, 3, 3)),
    "spd": _root @ _root.mT + np.eye(3),
    "image": _rng.normal(size=(2, 2, 5, 6)),
    "kernel": _rng.normal(size=(3, 2, 2, 3)),
    "i": np.array([2, 0, -1, 2]),
    "j": np.array([[0], [2]]),
    "k": np.array(1),
}

_UNARY = {
    "v": "abs negative square sign floor ceil trunc rint exp expm1 exp2 cbrt sin cos tan sinh cosh "
    "tanh arctan arcsinh reciprocal deg2rad rad2deg isnan isinf isfinite logical_not real imag "
    "conj",
    "p": "log log1p log2 log10 sqrt arcsin arccos arctanh",
    "q": "arccosh",
    "t": "sum prod mean var std max min ptp argmax argmin cumsum cumprod all any ravel transpose "
    "flip sort argsort diff median count_nonzero nansum nanmean average zeros_like ones_like "
    "tril triu diagonal trace trapezoid round nan_to_num",
    "s": "atleast_1d atleast_2d",
}
_BINARY = (
    "add subtract multiply divide floor_divide remainder maximum minimum hypot arctan2 logaddexp "
    "equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor "
    "isclose allclose dot matmul inner outer kron"
)
_SPECIAL = {
    "v": "erf erfc erfcx expit log_expit ndtr log_ndtr i0 i0e i1 i1e gamma gammaln gammasgn "
    "digamma softplus",
    "p": "logit erfinv erfcinv ndtri",
    "t": "logsumexp softmax log_softmax",
    "q, p": "xlogy xlog1py beta betaln gammainc gammaincc gammaincinv gammainccinv",
    "q, 4 * q * p": "gammainc gammaincc",
    "q, s, p": "betainc betaincc betaincinv",
}
_ALONG_AXES = "sum prod mean var std max min logsumexp"
_FOURIER = "fft ifft rfft irfft"

ROWS = [
    *(f"xp.{f}({x})" for x, names in _UNARY.items() for f in names.split()),
    *(f"xp.{f}(m, v)" for f in _BINARY.split()),
    *(f"xp.{f}(m, v)" for f in ["append", "heaviside", "vecdot"]),
    *(f"xp.{f}(xp.where(m > 1, np.nan, m), 1)" for f in ["nanmax", "nanmin"]),
    *(f"xp.convolve({pair}, {mode!r})" for pair, mode in
      [("v, w[1:]", "full"), ("v[2:], w", "same"), ("v, w[2:]", "valid")]),
    "xp.cov(m)", "xp.corrcoef(n, rowvar=False)", "xp.vdot(1j * v, w)", "xp.isin(i, j)",
    "xp.select([v > 0, w > 0], [v, w], s)", "xp.bincount(i + 1, v, 5)", "xp.percentile(m, 30, 1)",
    "xp.percentile(m, 70, (0, 1), keepdims=True)",
    "xp.polyval([s, 2, -s], v)",
    *(f"xp.special.{f}({x})" for x, names in _SPECIAL.items() for f in names.split()),
    *(f"xp.{f}(t, axis=(0, -1), keepdims=True)" for f in _ALONG_AXES.split()),
    *(f"xp.{f}(t, axis=1)" for f in ["argmax", "cumsum", "cumprod", "sort", "argsort", "median"]),
    *(f"xp.fft.{f}(m, n={n}, norm={norm!r})" for f in _FOURIER.split() for n, norm in
      [(None, None), (3, "ortho"), (7, "forward")]),
    *(f"xp.fft.{f}n(t, s=(3, 5), axes=(0, 2), norm='ortho')" for f in _FOURIER.split()),
    *(f"xp.fft.{f}2(t)" for f in _FOURIER.split()),
    *(f"xp.pad(m, ((1, 5), (0, 2)), {mode!r})" for mode in
      ["constant", "edge", "reflect", "symmetric", "wrap"]),
    *(f"xp.linalg.norm(t, {order}, (1, 2))" for order in ["None", "'nuc'", 1, -2, "np.inf"]),
    *(f"xp.linalg.norm(m, {order}, 0, True)" for order in [0, 1, 3, "-np.inf"]),
    "xp.nn.convolve(image, kernel, ((1, 0), (2, 3)), 2, 2)",
    *(f"xp.nn.correlate(image, kernel, {options})" for options in
      ["'valid'", "'full', (2, 1)", "'half', 1, (2, 1)", "((1, 0), (2, 3)), 2, 2"]),
    *(f"xp.nn.pool(image, (2, 3), {options}, {mode!r})" for mode in
      ["max", "sum", "average_inc_pad", "average_exc_pad"] for options in
      ["True, None, 0", "False, (3, 2), 0", "False, None, 0", "True, (1, 2), (1, 2)"]),
    *"""
    q**v + p**2 + 2**v + v**3 + q**-1 + q**0.5
    (i & 3) | (i ^ 1) + ~i + i // 2 + i % 3
    xp.where(v > 0, m, s)
    xp.clip(m, -0.3, p)
    xp.clip(m, a_min=-0.3, a_max=None) + m.clip(max=p)
    xp.cov(v, w) + xp.corrcoef(n[:, 0], p, False)
    xp.astype(i, "float64") * v
    xp.angle(v + 1j * w) + xp.abs(v + 1j * w)
    xp.exp(v + 1j * w) * xp.conj(w - 2j)
    xp.round(100 * m, -1) + xp.round(m, 1)
    t[1]
    t[:, ::-2, 1:]
    t[None, ..., -1]
    t[k, :, k]
    t[:, j, i]
    t[j // 2, :, i]
    t[k, ..., i, None]
    m[:, np.array([True, False, True, True])]
    m[k:, : k + 2]
    xp.take(t, i, axis=2)
    xp.take_along_axis(m, j.T[:, :1] + i[None], 1)
    xp.updated(m, (slice(1, None), slice(None, None, 2)), s, False)
    xp.updated(m, k, v, False)
    xp.updated(m, (k, k), s, True)
    xp.updated(t, (j // 2, slice(None), i[:3]), s * v[:3], False)[0]
    xp.updated(v, i, w, True)
    xp.segment_sum(n, i % 3, 3)
    xp.one_hot(i % 3, 3)
    xp.reshape(t, (4, -1))
    xp.moveaxis(t, 0, -1) + xp.swapaxes(t, 0, 2)[0, :, None]
    xp.squeeze(xp.expand_dims(m, (0, 2)), 2)
    xp.broadcast_to(v, (2, 3, 4))
    xp.concatenate([m, v[None]])
    xp.stack([v, w], -1)
    xp.hstack([v, s])
    xp.vstack([m, v])
    xp.column_stack([n, v])
    xp.split(m, 2, 1)[1] + xp.split(m, [1, 3], -1)[1]
    xp.tile(m, (2, 1, 2))
    xp.repeat(m, 2, 0)
    xp.repeat(v, [1, 0, 3, 2])
    xp.roll(t, (1, -5), (1, 2)) + xp.roll(t, k)
    xp.pad(v, 2, constant_values=1.5)
    xp.stack(xp.meshgrid(v, w[:3], p[:2]))
    xp.diag(v, 1) + xp.diag(w, -1)
    xp.diag(m, -1) + xp.diagonal(n, 3)
    xp.tril(m, 1) + xp.triu(m, -1)
    xp.eye(3, 4, 1) * v + xp.identity(4)[:3]
    xp.arange(1, 9, 2) * v + xp.full(4, s) + xp.zeros(4) + xp.ones(4) + xp.full_like(v, 2)
    xp.linspace(s, v, 5)
    xp.nonzero(np.array([[0, 1], [2, 0]]))[1] + s
    xp.top_k(m, 2)[0] * xp.top_k(m, 2)[1]
    xp.searchsorted(xp.sort(v), m, side="right")
    xp.interp(m, xp.cumsum(p) - 1, w, left=-3.0)
    xp.quantile(m, p[:2], axis=1)
    xp.average(m, 1, p) + xp.trapezoid(m, xp.cumsum(p))
    xp.cross(a, v[:3])
    t @ n
    a @ t
    xp.tensordot(t, m, ([2, 1], [1, 0]))
    xp.einsum("bij,jk,k->ib", t, n, n[0])
    xp.einsum("...ii,...ij", a, t)
    xp.einsum("ij,ij,kj->", m, m[:1], n.T)
    xp.einsum("bij->jb", t)
    xp.special.polygamma(2, q)
    xp.special.multigammaln(q, 3)
    xp.special.ndtri_exp(-(q**5))
    xp.special.iv(2.5, 3 * q) + xp.special.iv(3, v) + xp.special.ive(-0.3, 200 * q)
    xp.linalg.cholesky((spd + spd.mT) / 2)
    xp.linalg.cholesky(a @ a.mT, upper=True)
    xp.linalg.solve(a, t)
    xp.linalg.solve(a[0], t) + xp.linalg.solve(a, v[:3])[..., None]
    xp.linalg.solve_triangular(spd, t)
    xp.linalg.solve_triangular(spd, t, "T", lower=True, unit_diagonal=True)
    xp.linalg.cho_solve((spd[0], True), v[:3])
    xp.linalg.inv(a)
    xp.linalg.inv(a) @ t
    t.mT @ xp.linalg.inv(a[0])
    xp.linalg.pinv(t)
    xp.linalg.det(a)
    xp.log(xp.abs(xp.linalg.det(a)))
    xp.stack(xp.linalg.slogdet(a))
    xp.linalg.expm(a)
    xp.linalg.matrix_power(a, 5) + xp.linalg.matrix_power(a, -2) + xp.linalg.matrix_power(a, 0)
    xp.linalg.eigvalsh(a, "U")
    xp.linalg.eigh(a)[1] ** 2
    xp.linalg.qr(t.mT)[0] ** 2
    xp.linalg.qr(t.mT, "r") ** 2
    xp.linalg.svd(t)[1] + xp.linalg.svd(t, compute_uv=False)
    xp.linalg.svd(t, full_matrices=False)[2] ** 2
    xp.fft.irfft(m + 1j * v, 7) + xp.fft.irfft(m * 1j, 6)[:, :1]
    xp.fft.fftshift(m) + xp.fft.ifftshift(m, 0)
    xp.fft.fftfreq(5, s)[:3] + xp.fft.rfftfreq(5, s)
    xp.nn.correlate(image[..., 0], kernel[..., 0], "full")
    xp.nn.convolve(image[None], kernel[:2][None], "half")
    xp.nn.cross_entropy(m, i[:3] % 3)
    xp.nn.layer_norm(t, v, w)
    """.strip().replace("\n    ", "\n").splitlines(),
]  # fmt: skip


def _updated(x, key, value, adds):
    x = x.copy()
    np.add.at(x, key, value) if adds else x.__setitem__(key, value)
    return x


def _segment_sum(data, ids, count):
    return np.array([data[ids == segment].sum(0) for segment in range(count)])


def _correlate(x, filters, border, stride=1, dilation=1):
    ndim = x.ndim - 2
    stride, dilation = np.broadcast_to(stride, ndim), np.broadcast_to(dilation, ndim)
    spread = np.zeros((*filters.shape[:2], *((np.array(filters.shape[2:]) - 1) * dilation + 1)))
    spread[(..., *(slice(None, None, d) for d in dilation))] = filters
    widths = {"valid": lambda k: 0, "full": lambda k: k - 1, "half": lambda k: k // 2}
    if border in widths:
        border = [(widths[border](k),) * 2 for k in spread.shape[2:]]
    padded = np.pad(x, [(0, 0), (0, 0), *border])
    y = np.array([[scipy.signal.correlate(b, f, "valid")[0] for f in spread] for b in padded])
    return y[(..., *(slice(None, None, step) for step in stride))]


def _convolve(x, filters, *options):
    return _correlate(x, np.flip(filters, range(2, x.ndim)), *options)


def _pool(x, window, ignore_border, stride, pad, mode):
    pad, stride = np.broadcast_to(pad, 2), stride or window
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pad, pad)], constant_values=np.nan)

    def spans(length, size, step):
        for start in range(0, length, step):
            if start + size <= length or not ignore_border:
                yield slice(start, start + size)
            if start + size >= length:
                return

    reduce = {
        "max": np.nanmax,
        "sum": np.nansum,
        "average_exc_pad": np.nanmean,
        "average_inc_pad": lambda block, axis: np.nan_to_num(block).mean(axis),
    }[mode]
    rows, columns = (list(spans(*axis)) for axis in zip(padded.shape[2:], window, stride))
    pooled = [[reduce(padded[..., r, c], axis=(2, 3)) for c in columns] for r in rows]
    return np.moveaxis(pooled, (0, 1), (2, 3))


def _module(base, **extras):
    return types.SimpleNamespace(**{name: getattr(base, name) for name in base.__all__} | extras)


def _by_matrix(function):
    return lambda a, *rest, **options: np.array(
        [
            function(x, *(b[i] if np.ndim(b) else b for b in rest), **options)
            for i, x in enumerate(a)
        ]
    )


REFERENCE = _module(
    np,
    special=scipy.special,
    logsumexp=scipy.special.logsumexp,
    updated=_updated,
    segment_sum=_segment_sum,
    one_hot=lambda labels, count: np.eye(count)[labels],
    top_k=lambda x, k: (-np.sort(-x)[..., :k], np.argsort(-x)[..., :k]),
    linalg=_module(
        np.linalg,
        expm=scipy.linalg.expm,
        cho_solve=scipy.linalg.cho_solve,
        solve_triangular=_by_matrix(scipy.linalg.solve_triangular),
    ),
    nn=types.SimpleNamespace(
        correlate=_correlate,
        convolve=_convolve,
        pool=_pool,
        cross_entropy=lambda x, y: -scipy.special.log_softmax(x, -1)[np.arange(len(y)), y],
        layer_norm=lambda x, scale, shift: (
            (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale
            + shift
        ),
    ),
)
