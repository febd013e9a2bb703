"""The pseudo-inverse, with derivatives that divide by no gap between the values that it keeps."""

from __future__ import annotations

from probgraph.core.gradients.custom import with_gradient
from probgraph.core.graph import known_value
from probgraph.core.leaves import as_node
from probgraph.core.node import ArrayLike, Node
from probgraph.core.ops import reductions
from probgraph.core.ops.elementwise import conj, where
from probgraph.core.ops.identity import results, stop_gradient
from probgraph.core.ops.matrices import Svd, adjoint
from probgraph.core.thresholds import threshold


def pseudo_inverse(a: Node, share: ArrayLike) -> Node:
    """V diag(p) U', where p is 1 / s, or zero for an s below `share` of the largest."""
    share = as_node(share)
    known = known_value(share)
    cuts_only_rounding = known is not None and bool((known <= 1e-5).all())

    def vjp(g: Node, y: Node, a: Node, share: Node) -> list[Node | None]:
        _, s, _, p = _factors(a, share)
        left_out = where(p == 0, s, 0) * reductions.sum(p, -1, keepdims=True)
        is_exact = reductions.all(left_out <= threshold(lambda limits: limits.eps**0.5, s.dtype))
        exact, truncated = _at_constant_rank(conj(g), y, a), _truncated(conj(g), a, share)
        return [conj(where(is_exact & cuts_only_rounding, exact, truncated)), None]

    u, _, v, p = _factors(a, share)
    return with_gradient(stop_gradient((v * p[..., None, :]) @ adjoint(u)), [a, share], vjp)


def _factors(a: Node, share: Node) -> tuple[Node, Node, Node, Node]:
    u, s, vh = results(Svd(False, True)(a))
    return u, s, adjoint(vh), where(s > share * s[..., :1], 1 / s, 0)


def _at_constant_rank(g: Node, y: Node, a: Node) -> Node:
    """The formula of Golub and Pereyra (1973), which can be differentiated again at any point."""
    tall, wide = adjoint(g) @ y @ adjoint(y), adjoint(y) @ y @ adjoint(g)
    return (tall - a @ (y @ tall)) + (wide - wide @ y @ a) - adjoint(y) @ g @ adjoint(y)


def _truncated(g: Node, a: Node, share: Node) -> Node:
    """The derivative if what is left out is not zero, by the divided differences of p."""
    u, s, v, p = _factors(a, share)
    inner = adjoint(u) @ adjoint(g) @ v
    (s_i, s_j), (p_i, p_j) = ((x[..., None], x[..., None, :]) for x in (s, p))
    straddles = (p_i == 0) != (p_j == 0)
    even = where(straddles, (p_i - p_j) / (s_i - s_j), -p_i * p_j)
    odd = where(straddles, (p_i + p_j) / (s_i + s_j), p_i * p_j)
    middle = (even * (inner + adjoint(inner)) + odd * (inner - adjoint(inner))) / 2
    tall = (adjoint(g) @ v - u @ inner) * p_j**2
    wide = p_i**2 * (adjoint(u) @ adjoint(g) - inner @ adjoint(v))
    return (u @ middle + tall) @ adjoint(v) + u @ wide
