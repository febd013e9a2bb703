"""The linear predictor of a formula's right side.

    η = intercept + (X - mean X) b + offset + Σ Z r[group] + Σ sds B z,    r = z (diag(sd) L)'

X, Z and B are the columns of the common terms, of a group's terms and of a smooth's basis. Each z
is standard normal, and L is the Cholesky factor of a correlation matrix.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from probgraph import core as pg
from probgraph import distributions as dist
from probgraph.core import Node
from probgraph.models.regression.design import Block, Design, safe_name
from probgraph.models.regression.priors import WIDTH, PriorChoice, coefficient_scales
from probgraph.models.regression.smooths import smooth_basis
from probgraph.models.regression.syntax import Expr, Term, distinct, expand, terms_of

_SMOOTH_OPTIONS = "k", "by", "period", "lower", "upper"


class Predictor:
    """The terms of a right side, sorted into their kinds.

    Args:
        design: The table and its model.
        priors: What declares the latents.
        expr: The right side.
        is_observed: The rows that have an outcome, by which the priors are scaled.
        prefix: What sets the names of its latents apart, such as "sigma_".

    Attributes:
        offset: The sum of the offsets.
        groups: For the columns that label each grouping, its terms with bars.
        cutpoints: Those of an ordinal outcome, once declared. They and η are both less `shift`.
        shift: The part of η that centring the columns has moved into the cutpoints.
    """

    def __init__(
        self,
        design: Design,
        priors: PriorChoice,
        expr: Expr,
        is_observed: np.ndarray,
        prefix: str = "",
    ) -> None:
        self._design, self._model, self._priors = design, design.model, priors
        self._rows, self._prefix = is_observed, prefix
        self.offset, self.groups = pg.asarray(0.0), dict[tuple[str, ...], list[Expr]]()
        self.cutpoints = self.shift = pg.asarray(0.0)
        self._common, self._smooths = list[Term](), list[Expr]()
        for term in terms_of(expr):
            if len(term) == 1 and term[0].calls("offset"):
                self.offset = self.offset + design.number(*term[0].arguments(1, 1)[0])
            elif len(term) == 1 and term[0].calls("s"):
                self._smooths.append(term[0])
                self._common += _unpenalised_terms(term[0])
            elif len(term) == 1 and term[0].op in ("|", "||"):
                for names in map(_grouping_columns, expand(term[0].args[1])):
                    names = next((x for x in self.groups if set(x) == set(names)), names)
                    self.groups.setdefault(names, []).append(term[0])
            else:
                self._common.append(term)

    def declare(self, centre: float, spread: float, cutpoints: Sequence[str] = ()) -> Node:
        """Declare the latents, and return η.

        Args:
            centre: A typical value of η less the offset.
            spread: About how much η could vary between rows.
            cutpoints: Labels of an ordinal outcome's cutpoints, which replace the intercept.
        """
        parts = [self._common_effects(centre, spread, cutpoints)]
        parts += [self._smooth(expr, WIDTH * spread) for expr in self._smooths]
        parts += [self._group_effects(*group, WIDTH * spread) for group in self.groups.items()]
        return sum(parts[1:], parts[0]) + self.offset

    def _common_effects(self, centre: float, spread: float, cutpoints: Sequence[str]) -> Node:
        terms = distinct([(), *self._common] if cutpoints else self._common)
        blocks, has_intercept = self._design.blocks(terms), () in terms
        total, shift = pg.asarray(0.0), pg.asarray(0.0)
        name = "cutpoints" if cutpoints else f"{self._prefix}Intercept"
        is_centred = has_intercept and bool(blocks) and not self._priors.given(name)
        if blocks:
            x = self._design.value(matrix := pg.concatenate([x.node for x in blocks], 1))[
                self._rows
            ]
            means = np.where(np.ptp(x, axis=0), x.mean(0), x[0]) * has_intercept
            unit = WIDTH * (spread if has_intercept else np.hypot(centre, spread))
            b = self._coefficients(blocks, x - means, unit)
            total, shift = (matrix - means if is_centred else matrix) @ b, means @ b
        if not has_intercept:
            return total
        latent = f"{name}_centred" if is_centred else name
        if cutpoints:
            dims, ordered = (
                self._design.dimension("cutpoint", cutpoints),
                dist.constraints.ordered_vector,
            )
            prior = dist.Normal(-centre, 2 * WIDTH * spread)
            self.cutpoints = self._priors.latent(latent, prior, dims=dims, support=ordered)
            value, self.shift = self.cutpoints + shift, shift if is_centred else self.shift
        else:
            intercept = self._priors.latent(latent, dist.Normal(centre, WIDTH * spread))
            dims, value, total = (), intercept - shift, intercept + total
        if is_centred:
            self._model.deterministic(name, value, dims=dims)
        return total

    def _coefficients(self, blocks: list[Block], x: np.ndarray, unit: float) -> Node:
        names, kind = [self._name("b", block.name) for block in blocks], self._name("b")
        titles, scales = [title for block in blocks for title in block.titles], np.ones(x.shape[1])
        if not all(self._priors.given(name, kind) for name in names):
            remedy = "Take a term out, or give every coefficient a prior of your own."
            scales = unit * coefficient_scales(x, titles, remedy)
        ends, parts = np.cumsum([len(block.labels) for block in blocks]), []
        for name, block, scale in zip(names, blocks, np.split(scales, ends)):
            dims = (
                () if block.labels == [""] else self._design.dimension(f"{name}_coef", block.labels)
            )
            prior = dist.Normal(0, scale if dims else scale[0])
            parts.append(self._priors.latent(name, prior, kind, dims=dims).reshape(-1))
        return pg.concatenate(parts)

    def _smooth(self, expr: Expr, unit: float) -> Node:
        variables, options = expr.arguments(1, 2, *_SMOOTH_OPTIONS)
        basis, by = smooth_basis(self._design, variables, options), options.get("by")
        label = safe_name("_".join(map(str, [*variables, *(["by", by] if by else [])])))
        label += f"_period_{options['period']}" if "period" in options else ""
        factor = self._design.factor(by) if by else None
        if by and not factor:
            basis = basis * (weight := self._design.number(by))[:, None]
            unit /= np.sqrt(np.mean(self._design.value(weight) ** 2))
        levels = (factor.dim,) if factor else ()
        prior = dist.HalfStudentT(3, unit)
        sd = self._priors.latent(self._name("sds", label), prior, self._name("sds"), dims=levels)
        name = self._name("z", f"s_{label}")
        dims = (*levels, *self._design.dimension(f"{name}_basis", range(basis.shape[1])))
        weights = sd[..., None] * self._model.latent(name, dist.Normal(0, 1), dims=dims)
        return pg.sum(basis * weights[factor.node], 1) if factor else basis @ weights

    def _group_effects(self, names: tuple[str, ...], terms: list[Expr], unit: float) -> Node:
        model, group, label = self._model, self._design.labels(names), safe_name(":".join(names))
        titles, columns, scales, sizes = self._group_columns(label, terms)
        dims = (
            self._design.dimension(self._name("r", f"{label}_coef"), titles) if titles[1:] else ()
        )
        prior = dist.HalfStudentT(3, unit * (scales if dims else scales[0]))
        sd = self._priors.latent(self._name("sd", label), prior, self._name("sd"), dims=dims)
        z = model.latent(self._name("z", label), dist.Normal(0, 1), dims=(group.dim, *dims))
        r = (
            z @ (sd[:, None] * self._correlation(label, titles, sizes)).T
            if max(sizes) > 1
            else sd * z
        )
        r = model.deterministic(self._name("r", label), r, dims=(group.dim, *dims))
        if not group.switch:
            model.data(f"{label}_included", 1.0)
            group.switch = f"{label}_included"
        r = r * model[group.switch]
        parts = [(r[:, j] if dims else r)[group.node] * x for j, x in enumerate(columns)]
        return sum(parts[1:], parts[0])

    def _group_columns(
        self, label: str, terms: list[Expr]
    ) -> tuple[list[str], list[Node], np.ndarray, list[int]]:
        """A group's titles, columns and their scales, and the size of each correlated set."""
        titles, columns, scales, sizes = list[str](), list[Node](), list[float](), list[int]()
        for expr in terms:
            blocks = self._design.blocks(inner := terms_of(expr.args[0]))
            own = ["Intercept"] * (() in inner) + [title for x in blocks for title in x.titles]
            if not own or set(own) & set(titles):
                raise ValueError(
                    f"({expr}) must add effects that {label!r} does not have yet. For a slope "
                    f"without an intercept, write (0 + x | {label})."
                )
            nodes = [pg.asarray(1.0)] * (() in inner)
            nodes += [x.node[:, j] for x in blocks for j in range(len(x.labels))]
            x = np.broadcast_arrays(self._rows, *map(self._design.value, nodes))[1:]
            scales += [*coefficient_scales(np.stack(x, 1)[self._rows], own, f"Mend ({expr}).")]
            titles, columns = titles + own, columns + nodes
            sizes += [len(own)] if expr.op == "|" else [1] * len(own)
        return titles, columns, np.array(scales), sizes

    def _correlation(self, label: str, titles: list[str], sizes: list[int]) -> Node:
        """The Cholesky factor, with a block for each correlated set. It records their pairs."""
        factor, pairs = pg.eye(len(titles)), list[tuple[int, int]]()
        for end, size in zip(itertools.accumulate(sizes), sizes):
            if size > 1:
                name = self._name("L", f"{label}_{titles[end - size]}" if pairs else label)
                block = self._priors.latent(name, dist.LKJCholesky(size, 1.0), self._name("L"))
                own = slice(end - size, end)
                factor = block if len(sizes) == 1 else factor.at[own, own].set(block)
                pairs += itertools.combinations(range(end - size, end), 2)
        name, (left, right) = self._name("cor", label), np.transpose(pairs)
        dims = self._design.dimension(
            f"{name}_pair", [f"{titles[i]}, {titles[j]}" for i, j in pairs]
        )
        self._model.deterministic(name, (factor @ factor.T)[left, right], dims=dims)
        return factor

    def _name(self, kind: str, label: str = "") -> str:
        return f"{kind}_{self._prefix}{label}" if label else f"{kind}_{self._prefix}"[:-1]


def _unpenalised_terms(smooth: Expr) -> list[Term]:
    """The constant and the linear part of a smooth, which join the common terms."""
    variables, options = smooth.arguments(1, 2, *_SMOOTH_OPTIONS)
    linear: list[Term] = [] if "period" in options else [(x,) for x in variables]
    return [(options["by"], *x) for x in [(), *linear]] if "by" in options else linear


def _grouping_columns(term: Term) -> tuple[str, ...]:
    parts = [x.arguments(1, 1)[0][0] if x.calls("C", "factor") else x for x in term]
    if wrong := [x for x in parts if x.op != "column"]:
        raise ValueError(f"Groups must be columns, as in g, g:h or g/h, and {wrong[0]} is not one.")
    return tuple(x.value for x in parts)
