"""The graph: nodes, array functions, loops, derivatives and compilation."""

from probgraph.core import nn, special
from probgraph.core.autodiff.derivatives import hessian, hessian_vector_product, jacobian, jvp, vjp
from probgraph.core.autodiff.grad import DisconnectedInputError, grad
from probgraph.core.compile.export import to_jax
from probgraph.core.compile.function import Function, function, substitute
from probgraph.core.compile.precision import RangeError
from probgraph.core.compile.verify import GradientError, verify_grad
from probgraph.core.control_flow import loop_gradient as _reverse  # noqa: F401  (registers a derivative)
from probgraph.core.control_flow.batching import vectorize
from probgraph.core.control_flow.cond import cond
from probgraph.core.control_flow.cumulative import cumprod, cumsum, prod
from probgraph.core.control_flow.scan import foldl, foldr, map, reduce, scan, scan_checkpoints
from probgraph.core.control_flow.scan_tracing import until
from probgraph.core.control_flow.tracing import loop, while_loop
from probgraph.core.graph.leaves import (
    SharedVariable,
    constant,
    matrix,
    scalar,
    shared,
    tensor,
    vector,
)
from probgraph.core.graph.node import Node
from probgraph.core.graph.printing import dprint, to_dot
from probgraph.core.graph.traversal import MissingInputError, known_value
from probgraph.core.graph.types import ShapeError
from probgraph.core.numpy import fft, linalg
from probgraph.core.numpy.indexing import (
    diagonal,
    nonzero,
    one_hot,
    segment_sum,
    select,
    take,
    take_along_axis,
)
from probgraph.core.numpy.manipulation import (
    append,
    atleast_1d,
    atleast_2d,
    column_stack,
    diag,
    hstack,
    identity,
    linspace,
    meshgrid,
    pad,
    repeat,
    roll,
    split,
    squeeze,
    tile,
    vstack,
)
from probgraph.core.numpy.mathematics import (
    allclose,
    angle,
    cbrt,
    convolve,
    deg2rad,
    diff,
    exp2,
    heaviside,
    interp,
    isclose,
    isin,
    nan_to_num,
    polyval,
    rad2deg,
    reciprocal,
    round,
    trapezoid,
)
from probgraph.core.numpy.methods import register_counterparts
from probgraph.core.numpy.products import (
    cross,
    dot,
    einsum,
    inner,
    kron,
    outer,
    tensordot,
    trace,
    vdot,
    vecdot,
)
from probgraph.core.numpy.sparse import matmul
from probgraph.core.numpy.statistics import (
    average,
    bincount,
    corrcoef,
    count_nonzero,
    cov,
    mean,
    median,
    nanmax,
    nanmean,
    nanmin,
    nansum,
    percentile,
    ptp,
    quantile,
    std,
    var,
)
from probgraph.core.primitives.casting import asarray, astype
from probgraph.core.primitives.creation import (
    arange,
    eye,
    full,
    full_like,
    ones,
    ones_like,
    tril,
    triu,
    zeros,
    zeros_like,
)
from probgraph.core.primitives.custom_gradient import custom_gradient
from probgraph.core.primitives.elementwise import (
    abs,
    add,
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctan2,
    arctanh,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    ceil,
    clip,
    conj,
    cos,
    cosh,
    divide,
    equal,
    exp,
    expm1,
    floor,
    floor_divide,
    greater,
    greater_equal,
    hypot,
    imag,
    invert,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    power,
    real,
    remainder,
    rint,
    sigmoid,
    sign,
    sin,
    sinh,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    trunc,
    where,
)
from probgraph.core.primitives.foreign import wrap_jax, wrap_numpy
from probgraph.core.primitives.identity import debug_print, require, shard, stop_gradient
from probgraph.core.primitives.indexing import flip
from probgraph.core.primitives.reductions import all, any, argmax, argmin, logsumexp, max, min, sum
from probgraph.core.primitives.shapes import (
    broadcast_arrays,
    broadcast_shapes,
    broadcast_to,
    concatenate,
    expand_dims,
    moveaxis,
    ravel,
    reshape,
    shape,
    stack,
    swapaxes,
    transpose,
)
from probgraph.core.primitives.sorting import argsort, searchsorted, sort, top_k
from probgraph.core.primitives.special import softplus
from probgraph.core.solvers.fixed_point import fixed_point
from probgraph.core.solvers.ode import odeint

# NumPy's other spellings
absolute, conjugate, mod, true_divide = abs, conj, remainder, divide
amax, amin, around = max, min, round

__all__ = [
    "DisconnectedInputError", "Function", "GradientError", "MissingInputError", "Node",
    "RangeError", "ShapeError", "SharedVariable", "abs", "absolute", "add", "all", "allclose",
    "amax", "amin", "angle", "any", "append", "arange", "arccos", "arccosh", "arcsin", "arcsinh",
    "arctan", "arctan2", "arctanh", "argmax", "argmin", "argsort", "around", "asarray", "astype",
    "atleast_1d", "atleast_2d", "average", "bincount", "bitwise_and", "bitwise_or", "bitwise_xor",
    "broadcast_arrays", "broadcast_shapes", "broadcast_to", "cbrt", "ceil", "clip", "column_stack",
    "concatenate", "cond", "conj", "conjugate", "constant", "convolve", "corrcoef", "cos", "cosh",
    "count_nonzero", "cov", "cross", "cumprod", "cumsum", "custom_gradient", "debug_print",
    "deg2rad", "diag", "diagonal", "diff", "divide", "dot", "dprint", "einsum", "equal", "exp",
    "exp2", "expand_dims", "expm1", "eye", "fft", "fixed_point", "flip", "floor", "floor_divide",
    "foldl", "foldr", "full", "full_like", "function", "grad", "greater", "greater_equal",
    "heaviside", "hessian", "hessian_vector_product", "hstack", "hypot", "identity", "imag",
    "inner", "interp", "invert", "isclose", "isfinite", "isin", "isinf", "isnan", "jacobian", "jvp",
    "known_value", "kron", "less", "less_equal", "linalg", "linspace", "log", "log1p", "log2",
    "log10", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor", "logsumexp",
    "loop", "map", "matmul", "matrix", "max", "maximum", "mean", "median", "meshgrid", "min",
    "minimum", "mod", "moveaxis", "multiply", "nan_to_num", "nanmax", "nanmean", "nanmin", "nansum",
    "negative", "nn", "nonzero", "not_equal", "odeint", "one_hot", "ones", "ones_like", "outer",
    "pad", "percentile", "polyval", "power", "prod", "ptp", "quantile", "rad2deg", "ravel", "real",
    "reciprocal", "reduce", "remainder", "repeat", "require", "reshape", "rint", "roll", "round",
    "scalar", "scan", "scan_checkpoints", "searchsorted", "segment_sum", "select", "shape", "shard",
    "shared", "sigmoid", "sign", "sin", "sinh", "softplus", "sort", "special", "split", "sqrt",
    "square", "squeeze", "stack", "std", "stop_gradient", "substitute", "subtract", "sum",
    "swapaxes", "take", "take_along_axis", "tan", "tanh", "tensor", "tensordot", "tile", "to_dot",
    "to_jax", "top_k", "trace", "transpose", "trapezoid", "tril", "triu", "true_divide", "trunc",
    "until", "var", "vdot", "vecdot", "vector", "vectorize", "verify_grad", "vjp", "vstack",
    "where", "while_loop", "wrap_jax", "wrap_numpy", "zeros", "zeros_like",
]  # fmt: skip

register_counterparts(globals())
register_counterparts(vars(special))
register_counterparts(vars(linalg), "linalg")
register_counterparts(vars(fft), "fft")
