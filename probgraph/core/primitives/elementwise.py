"""NumPy's elementwise functions, each with its NumPy form, its JAX form and its derivatives.

In a derivative, `g` is the cotangent, `y` the result, and `x` or `a`, `b` the operands.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from probgraph.core.graph.leaves import as_node
from probgraph.core.graph.node import ArrayLike, Failure, Node
from probgraph.core.graph.traversal import known_value
from probgraph.core.graph.types import Type
from probgraph.core.primitives.casting import astype
from probgraph.core.primitives.pointwise import Elementwise, Kind, transcendental


def _or_logical(numeric: Callable[..., Any], logical: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: logical(a, b) if a.dtype == bool else numeric(a, b)


def _predicate(
    label: str, jax: Callable[..., Any], arity: int, kind: Kind = Kind.TEST, **options: Any
) -> Elementwise:
    return Elementwise(label, getattr(np, label), jax, *[None] * arity, kind=kind, **options)


def _step_function(label: str, **options: Any) -> Elementwise:
    """A function that is constant between jumps."""
    return Elementwise(label, getattr(np, label), getattr(jnp, label), None, **options)


# Selection. `masked(live, x)` is `where(live, x, 0)`; as a cotangent it also tells the rest of
# the backward pass that nothing flows through the other entries, not even a NaN.

MASK = Elementwise(
    "mask",
    lambda live, x: np.where(live, x, np.zeros_like(x)),
    lambda live, x: lax.select(live, x, lax.full_like(x, 0)),
    None,
    lambda g, y, live, x: masked(live, g),
    kind=Kind.SELECT,
)
SELECT = Elementwise(
    "where",
    np.where,
    lax.select,
    None,
    lambda g, y, condition, a, b: masked(condition, g),
    lambda g, y, condition, a, b: masked(logical_not(condition), g),
    kind=Kind.SELECT,
)
# A `where` whose gradient goes straight through to its first branch. A sampler rejects a point
# whose density is -inf whatever the gradient, so a mask would be wasted work.
GUARD = Elementwise("guard", np.where, lax.select, None, lambda g, *_: g, None, kind=Kind.SELECT)


def masked(live: Node, x: Node) -> Node:
    """`x` where `live` holds, and zero elsewhere."""
    if x.op is not MASK:
        return MASK(live, x)
    return x if x.inputs[0] is live else MASK(live & x.inputs[0], x.inputs[1])


def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike) -> Node:
    """`x` where the condition holds, else `y`. The branch not taken adds nothing to a gradient."""
    return SELECT(condition, x, y)


def _extremum_vjp(g: Node, loses: Node, ties: Node) -> Node:
    return masked(logical_not(loses), g * where(ties, 0.5, 1.0))


maximum = Elementwise(
    "maximum",
    np.maximum,
    lax.max,
    lambda g, y, a, b: _extremum_vjp(g, a < b, a == b),
    lambda g, y, a, b: _extremum_vjp(g, b < a, a == b),
    doc="The larger of x1 and x2, or NaN if either is. A tie shares the gradient.",
)
minimum = Elementwise(
    "minimum",
    np.minimum,
    lax.min,
    lambda g, y, a, b: _extremum_vjp(g, a > b, a == b),
    lambda g, y, a, b: _extremum_vjp(g, b > a, a == b),
    doc="The smaller of x1 and x2, or NaN if either is. A tie shares the gradient.",
)


def clip(
    a: ArrayLike,
    a_min: ArrayLike = None,
    a_max: ArrayLike = None,
    *,
    min: ArrayLike = None,
    max: ArrayLike = None,
) -> Node:
    """`a` limited to [a_min, a_max], which NumPy also calls `min` and `max`. None is no limit."""
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise ValueError("Give clip each limit once: a_min or min, and a_max or max.")
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    a = as_node(a) if low is None else maximum(a, low)
    return a if high is None else minimum(a, high)


# Arithmetic


class _Power(Elementwise):
    """A negative power of a whole number is not whole, and XLA would give arbitrary bits for it."""

    problem = "an integer cannot be raised to the negative power {}: make the base a float"

    def infer(self, *inputs: Node) -> Type:
        known = known_value(inputs[1]) if inputs[1].dtype.kind == "i" else None
        if known is not None and (known < 0).any():
            raise ValueError(f"In power, {self.problem.format(known.min())}.")
        return super().infer(*inputs)

    def failure(self, node: Node) -> Failure | None:
        exponent = node.inputs[1]
        if exponent.dtype.kind != "i" or exponent.is_constant:
            return None
        return Failure(exponent < 0, ValueError, self.problem, (exponent,))


def _floor_divide(a: Any, b: Any) -> Any:
    """NumPy's answer for a whole number over zero is 0, and JAX's is -1 or -2."""
    quotient = jnp.floor_divide(a, b)
    return quotient if a.dtype.kind == "f" else jnp.where(b == 0, 0, quotient)


def _power_vjp_in_base(g: Node, y: Node, a: Node, b: Node) -> Node:
    exponent = known_value(b)
    if exponent is not None and exponent.all():
        return g * b * a ** (b - 1)
    return g * b * where((a == 0) & (b == 0), 1, a) ** (b - 1)  # not 0 * inf at 0 ** 0


add = Elementwise(
    "add",
    np.add,
    _or_logical(lax.add, lax.bitwise_or),
    lambda g, *_: g,
    lambda g, *_: g,
    doc="x1 + x2.",
)
subtract = Elementwise(
    "subtract", np.subtract, lax.sub, lambda g, *_: g, lambda g, *_: -g, refuses="b", doc="x1 - x2."
)
multiply = Elementwise(
    "multiply",
    np.multiply,
    _or_logical(lax.mul, lax.bitwise_and),
    lambda g, y, a, b: g * b,
    lambda g, y, a, b: g * a,
    doc="x1 * x2.",
)
divide = Elementwise(
    "divide",
    np.divide,
    lax.div,
    lambda g, y, a, b: g / b,
    lambda g, y, a, b: -(g / b) * y,
    kind=Kind.INEXACT,
    doc="x1 / x2, as a float.",
)
power = _Power(
    "power",
    np.power,
    jnp.power,
    _power_vjp_in_base,
    lambda g, y, a, b: g * y * log(where(a == 0, 1, a)),
    costly=True,
    refuses="b",
    doc="x1 ** x2. An integer to a negative power is an error.",
)
negative = Elementwise("negative", np.negative, lax.neg, lambda g, y, x: -g, refuses="b", doc="-x.")
square = Elementwise(
    "square", np.square, lambda x: x * x, lambda g, y, x: g * (2 * x), doc="x * x."
)
floor_divide = Elementwise(
    "floor_divide",
    np.floor_divide,
    _floor_divide,
    None,
    None,
    refuses="bc",
    doc="x1 // x2. As in NumPy, an integer over zero gives 0.",
)
remainder = Elementwise(
    "remainder",
    np.remainder,
    jnp.remainder,
    lambda g, *_: g,
    lambda g, y, a, b: -g * (a // b),
    refuses="bc",
    doc="x1 % x2, which has the sign of x2.",
)
sign = _step_function("sign", refuses="b", doc="-1, 0 or 1, by the sign of x.")
floor = _step_function("floor", refuses="c", doc="x, rounded down.")
ceil = _step_function("ceil", refuses="c", doc="x, rounded up.")
trunc = _step_function("trunc", refuses="c", doc="x, rounded towards zero.")
rint = _step_function("rint", doc="The nearest whole number. Halves go to the even side.")


# Complex numbers. Cotangents follow JAX: they are not conjugated.

REAL = Elementwise("real", np.real, lax.real, lambda g, y, x: astype(g, x.dtype), kind=Kind.REAL)
CONJ = Elementwise("conj", np.conj, lax.conj, lambda g, y, x: conj(g))
imag = Elementwise(
    "imag",
    np.imag,
    jnp.imag,
    lambda g, y, x: g * (-1j if x.dtype.kind == "c" else 0),
    kind=Kind.REAL,
    doc="The imaginary part.",
    names=("val",),
)
abs = Elementwise(
    "abs",
    np.abs,
    jnp.abs,
    lambda g, y, x: g * _direction(x, y),
    kind=Kind.REAL,
    doc="|x|. Its gradient at zero is zero.",
)


def _direction(x: Node, magnitude: Node) -> Node:
    return conj(x) / where(magnitude == 0, 1, magnitude) if x.dtype.kind == "c" else sign(x)


def real(val: ArrayLike) -> Node:
    """The real part."""
    val = as_node(val)
    return REAL(val) if val.dtype.kind == "c" else val


def conj(x: ArrayLike, /) -> Node:
    """The complex conjugate."""
    x = as_node(x)
    return CONJ(x) if x.dtype.kind == "c" else x


# Exponentials and logarithms


def _softmax_weight(a: Node, b: Node) -> Node:
    """exp(a) / (exp(a) + exp(b)), which is zero for a = -inf even if b is too."""
    return where(a == -np.inf, 0, sigmoid(a - b))


def _numpy_sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))


exp = transcendental("exp", np.exp, lax.exp, lambda g, y, x: g * y, doc="e ** x.")
expm1 = transcendental(
    "expm1", np.expm1, lax.expm1, lambda g, y, x: g * exp(x), doc="exp(x) - 1, exact near zero."
)
log: Elementwise = transcendental(
    "log", np.log, lax.log, lambda g, y, x: g / x, doc="The natural logarithm."
)
log1p = transcendental(
    "log1p", np.log1p, lax.log1p, lambda g, y, x: g / (1 + x), doc="log(1 + x), exact near zero."
)
log2 = transcendental(
    "log2", np.log2, jnp.log2, lambda g, y, x: g / (x * math.log(2)), doc="The logarithm to base 2."
)
log10 = transcendental(
    "log10",
    np.log10,
    jnp.log10,
    lambda g, y, x: g / (x * math.log(10)),
    doc="The logarithm to base 10.",
)
sqrt = transcendental(
    "sqrt", np.sqrt, lax.sqrt, lambda g, y, x: g / (2 * y), doc="The square root."
)
sigmoid: Elementwise = transcendental(
    "sigmoid",
    _numpy_sigmoid,
    lax.logistic,
    lambda g, y, x: g * (y * sigmoid(-x)),
    doc="1 / (1 + exp(-x)).",
)
logaddexp = transcendental(
    "logaddexp",
    np.logaddexp,
    jnp.logaddexp,
    lambda g, y, a, b: g * _softmax_weight(a, b),
    lambda g, y, a, b: g * _softmax_weight(b, a),
    doc="log(exp(x1) + exp(x2)), without overflow.",
)

# Trigonometry

sin = transcendental("sin", np.sin, lax.sin, lambda g, y, x: g * cos(x), doc="The sine.")
cos: Elementwise = transcendental(
    "cos", np.cos, lax.cos, lambda g, y, x: -g * sin(x), doc="The cosine."
)
tan = transcendental(
    "tan", np.tan, lax.tan, lambda g, y, x: g * (1 + square(y)), doc="The tangent."
)
sinh = transcendental(
    "sinh", np.sinh, lax.sinh, lambda g, y, x: g * cosh(x), doc="The hyperbolic sine."
)
cosh: Elementwise = transcendental(
    "cosh", np.cosh, lax.cosh, lambda g, y, x: g * sinh(x), doc="The hyperbolic cosine."
)
tanh = transcendental(
    "tanh",
    np.tanh,
    lax.tanh,
    lambda g, y, x: g * ((1 - y) * (1 + y)),
    doc="The hyperbolic tangent.",
)
arcsin = transcendental(
    "arcsin",
    np.arcsin,
    lax.asin,
    lambda g, y, x: g / sqrt((1 - x) * (1 + x)),
    doc="The inverse of `sin`, from -π/2 to π/2.",
)
arccos = transcendental(
    "arccos",
    np.arccos,
    lax.acos,
    lambda g, y, x: -g / sqrt((1 - x) * (1 + x)),
    doc="The inverse of `cos`, from 0 to π.",
)
arctan = transcendental(
    "arctan",
    np.arctan,
    lax.atan,
    lambda g, y, x: g / (1 + square(x)),
    doc="The inverse of `tan`, from -π/2 to π/2.",
)
arcsinh = transcendental(
    "arcsinh", np.arcsinh, lax.asinh, lambda g, y, x: g / hypot(x, 1), doc="The inverse of `sinh`."
)
arccosh = transcendental(
    "arccosh",
    np.arccosh,
    lax.acosh,
    lambda g, y, x: g / (sqrt(x - 1) * sqrt(x + 1)),
    doc="The inverse of `cosh`, from 0 up.",
)
arctanh = transcendental(
    "arctanh",
    np.arctanh,
    lax.atanh,
    lambda g, y, x: g / ((1 - x) * (1 + x)),
    doc="The inverse of `tanh`.",
)
hypot: Elementwise = transcendental(
    "hypot",
    np.hypot,
    jnp.hypot,
    lambda g, y, a, b: g * (a / where(y == 0, 1, y)),
    lambda g, y, a, b: g * (b / where(y == 0, 1, y)),
    doc="sqrt(x1 ** 2 + x2 ** 2), without overflow.",
)
arctan2 = transcendental(
    "arctan2",
    np.arctan2,
    lax.atan2,
    lambda g, y, a, b: g * (b / hypot(a, b) / hypot(a, b)),
    lambda g, y, a, b: -g * (a / hypot(a, b) / hypot(a, b)),
    doc="The angle of the point (x2, x1), from -π to π.",
)

# Comparisons and logic

equal = _predicate("equal", lax.eq, 2, doc="x1 == x2.")
not_equal = _predicate("not_equal", lax.ne, 2, doc="x1 != x2.")
less = _predicate("less", lax.lt, 2, refuses="c", doc="x1 < x2.")
less_equal = _predicate("less_equal", lax.le, 2, refuses="c", doc="x1 <= x2.")
greater = _predicate("greater", lax.gt, 2, refuses="c", doc="x1 > x2.")
greater_equal = _predicate("greater_equal", lax.ge, 2, refuses="c", doc="x1 >= x2.")
isnan = _predicate("isnan", jnp.isnan, 1, doc="Whether x is NaN.")
isinf = _predicate("isinf", jnp.isinf, 1, doc="Whether x is infinite.")
isfinite = _predicate("isfinite", jnp.isfinite, 1, doc="Whether x is neither infinite nor NaN.")
logical_and = _predicate(
    "logical_and", lax.bitwise_and, 2, Kind.LOGICAL, doc="Whether both are true."
)
logical_or = _predicate(
    "logical_or", lax.bitwise_or, 2, Kind.LOGICAL, doc="Whether either is true."
)
logical_xor = _predicate(
    "logical_xor", lax.bitwise_xor, 2, Kind.LOGICAL, doc="Whether just one is true."
)
logical_not: Elementwise = _predicate(
    "logical_not", lax.bitwise_not, 1, Kind.LOGICAL, doc="Whether x is false."
)


def _bitwise(label: str, logical: Elementwise, *, doc: str) -> Callable[..., Node]:
    """A function on integers that, on booleans, builds the logical op."""
    on_integers = _predicate(label, logical.jax, len(logical.partials), Kind.SAME, doc=doc)

    def function(*operands: ArrayLike) -> Node:
        nodes = [as_node(x) for x in operands]
        if any(x.type.is_inexact for x in nodes):
            raise TypeError(
                f"{label} takes booleans or integers, not {nodes}. "
                "Comparisons need brackets, as in (x > 0) & (x < 1)."
            )
        return (logical if all(x.dtype == bool for x in nodes) else on_integers)(*nodes)

    function.__qualname__ = label
    return functools.update_wrapper(function, on_integers, ("__name__", "__doc__"), ())


bitwise_and = _bitwise("bitwise_and", logical_and, doc="x1 & x2, for booleans or integers.")
bitwise_or = _bitwise("bitwise_or", logical_or, doc="x1 | x2, for booleans or integers.")
bitwise_xor = _bitwise("bitwise_xor", logical_xor, doc="x1 ^ x2, for booleans or integers.")
invert = _bitwise("invert", logical_not, doc="~x, for booleans or integers.")
