"""Maximizing a log density, and checking that the result is a mode.

An optimiser's own verdict is unreliable: it reports success on a plateau that rises for ever, and
failure at a mode found to the last bit. So its answer is judged by the shape of the density there.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from probgraph import core as pg
from probgraph.core.compile.program import Program
from probgraph.core.graph.body import Body
from probgraph.core.graph.leaves import placeholder
from probgraph.core.graph.node import Node
from probgraph.core.graph.traversal import evaluate
from probgraph.core.runtime import callbacks, xla
from probgraph.imports import importing
from probgraph.inference.optimize import scales
from probgraph.ppl.density.joint import Density
from probgraph.ppl.spec.variables import Latent

MAX_NEWTON_SIZE = 1000  # up to this size, Newton's method finishes the search
MAX_ROUNDS, MAX_NEWTON_STEPS = 20, 50
TOLERANCE = 1e-7  # on the log density, so about 0.0004 standard deviations
FLAT_CURVATURE = 1e-13  # as a share of the curvature along the axes
DISTANCES = 4.0 ** np.arange(13)
OVERFLOW = 1e290


class ModeError(RuntimeError):
    """No mode was found, or the density is not shaped like a normal one there."""


class Curvature(NamedTuple):
    """The eigendecomposition of a Hessian H, scaled so that the latents' units do not matter.

    -H = D^-1 V diag(values) V' D^-1, where D = diag(scale) and V = vectors.
    """

    scale: np.ndarray
    values: np.ndarray  # ascending
    vectors: np.ndarray  # as columns

    @classmethod
    def of(cls, hessian: np.ndarray) -> Curvature:
        diagonal = np.abs(np.diag(hessian))
        scale = np.where(diagonal > 1 / OVERFLOW, diagonal, 1.0) ** -0.5
        return cls(scale, *np.linalg.eigh(-hessian * scale * scale[:, None]))

    def newton_step(self, gradient: np.ndarray) -> np.ndarray:
        """Newton's step with the absolute value of each curvature, so uphill even at a saddle."""
        along = (self.scale * gradient) @ self.vectors
        return self.scale * (self.vectors @ (along / np.maximum(abs(self.values), FLAT_CURVATURE)))


class LogDensity:
    """A model's log density and its derivatives, as functions of NumPy vectors of free coordinates.

    Attributes:
        uses_gradient: Whether calls return a gradient after the value.
        owners: The latent that each coordinate belongs to.
    """

    def __init__(self, density: Density, *, jacobian: bool, gradient: bool) -> None:
        self.density, self.size, self.uses_gradient = density, density.position.size, gradient
        self.owners: list[Latent] = [b.latent for b in density.blocks for _ in range(b.free.size)]
        total = density.total(jacobian=jacobian)
        self._gradient = [density.gradient(total)] if gradient else []
        self._first = _compile([density.position], density.finish([total, *self._gradient]))
        self._values = density.at_position([block.value for block in density.blocks])

    def __call__(self, position: np.ndarray) -> list[np.ndarray]:
        return self._first(position)

    def log_density(self, position: np.ndarray) -> float:
        return float(self(position)[0])

    def scales(self, position: np.ndarray, guess: np.ndarray | None = None) -> np.ndarray:
        """The length of each coordinate over which the log density bends by about 1."""
        guess = np.ones(self.size) if guess is None else guess
        if not self.uses_gradient:
            return scales.from_values(self.log_density, position, guess)
        return scales.from_gradients(
            lambda x: np.array([self(row)[1] for row in x]), position, guess
        )

    def hessian(self, position: np.ndarray) -> np.ndarray:
        """The exact Hessian, computed a column at a time to save memory."""
        columns = np.array(
            [self._hessian_vector_product(position, axis)[0] for axis in np.eye(self.size)]
        )
        return (columns + columns.T) / 2

    def values(self, position: np.ndarray) -> np.ndarray:
        """The entries of every latent, on its own scale, in one vector."""
        found = evaluate(self._values, {self.density.position: position})
        return np.concatenate([np.ravel(x) for x in found])

    def culprit(self, direction: np.ndarray) -> str:
        """The label of the latent that moves most along `direction`."""
        return self.owners[int(np.argmax(np.abs(direction)))].label

    @functools.cached_property
    def _hessian_vector_product(self) -> Callable[..., list[np.ndarray]]:
        density, vector = self.density, placeholder(self.density.position.type)
        product = density.gradient(pg.sum(self._gradient[0] * vector))
        return _compile([density.position, vector], density.finish([product]))


def find_mode(objective: LogDensity, starts: Sequence[np.ndarray], max_steps: int) -> np.ndarray:
    """The highest point that is reached from any of `starts`, if it is a mode."""
    with np.errstate(all="ignore"):
        best = find_highest(objective, starts, max_steps)
        for _ in range(MAX_ROUNDS):
            position, curvature = _newton(objective, best)
            _refuse_overflow(objective, position)
            scales = objective.scales(position)
            higher = _find_higher_point(objective, position, curvature, scales)
            if higher is None:
                _require_stationary(objective, position, curvature, scales)
                return position
            best = _maximize(objective, higher, max_steps)
    raise _unbounded_error(objective, best - position)


def find_highest(objective: LogDensity, starts: Sequence[np.ndarray], max_steps: int) -> np.ndarray:
    """The highest point that is reached from any of `starts`, be it a mode or not."""
    with np.errstate(all="ignore"):
        return max((_maximize(objective, x, max_steps) for x in starts), key=objective.log_density)


def _maximize(objective: LogDensity, position: np.ndarray, max_steps: int) -> np.ndarray:
    """Run SciPy's optimiser afresh from where it stopped, until that gains nothing.

    Each run has its origin there, and measures in the local scales, so that units do not matter.
    """
    with importing:
        from scipy.optimize import minimize

    lp, scales = objective.log_density(position), objective.scales(position)
    origin = np.zeros(objective.size)

    def loss(z: np.ndarray) -> tuple[float, np.ndarray] | float:
        value, *gradient = objective(x := position + scales * z)
        if value == math.inf:
            raise _unbounded_error(objective, x)
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            # A line search recovers from a large finite loss, but not from an infinite one.
            value, gradient = np.array(lp - abs(lp) - 1), [np.zeros_like(x)]
        return (-float(value), -scales * gradient[0]) if objective.uses_gradient else -float(value)

    options: dict[str, Any]
    if objective.uses_gradient:
        method, options = "L-BFGS-B", {"ftol": 1e-15, "gtol": 0, "maxcor": 20, "maxfun": math.inf}
    else:
        method, options = "Nelder-Mead", {"adaptive": objective.size > 2}
        options["initial_simplex"] = np.eye(objective.size + 1, objective.size, -1)
    left = max_steps
    for _ in range(MAX_ROUNDS):
        if not objective.uses_gradient:
            options["xatol"] = options["fatol"] = _tolerance(lp) / 100
        found = minimize(
            loss,
            origin,
            method=method,
            jac=objective.uses_gradient or None,
            options=options | {"maxiter": left},
        )
        end = position + scales * found.x
        gain, left = objective.log_density(end) - lp, left - max(found.nit, 1)
        if gain > 0:
            position, lp = end, lp + gain
        if not gain > _tolerance(lp):
            break
        _refuse_overflow(objective, position)
        if left <= 0:
            raise ModeError(
                f"The search for a mode did not converge in {max_steps} steps. Raise "
                "max_steps, give a better init, or check that the density has a maximum."
            )
        scales = objective.scales(position, scales)
    return position


def _newton(objective: LogDensity, position: np.ndarray) -> tuple[np.ndarray, Curvature | None]:
    """Refine a position by Newton's method, which scales and correlations do not slow down."""
    curvature = None
    if not objective.uses_gradient or objective.size > MAX_NEWTON_SIZE:
        return position, None
    with contextlib.suppress(NotImplementedError):  # a user's vjp has no derivative of its own
        for _ in range(MAX_NEWTON_STEPS):
            if not np.isfinite(hessian := objective.hessian(position)).all():
                return position, None
            curvature, (lp, gradient) = Curvature.of(hessian), objective(position)
            step = curvature.newton_step(gradient)
            trials = (position + step / 2**halvings for halvings in range(30))
            better = next((x for x in trials if lp < objective.log_density(x) < math.inf), None)
            if better is None:
                break
            position = better
    return position, curvature


def _find_higher_point(
    objective: LogDensity, position: np.ndarray, curvature: Curvature | None, scales: np.ndarray
) -> np.ndarray | None:
    """A higher point far along some line, if there is one. The density must fall along the rest.

    It may stay level only while a latent approaches a bound, where the mode then lies.
    """
    lp, level = objective.log_density(position), None
    for line in _search_directions(position, curvature, np.maximum(scales, 1)):
        for direction in (line, -line):
            last = None
            for distance in DISTANCES:
                point = position + distance * direction
                rise = objective.log_density(point) - lp
                if rise == math.inf:
                    raise _unbounded_error(objective, direction)
                if rise > _tolerance(lp):
                    return point
                if not abs(rise) <= _tolerance(lp):
                    break
                last = point
            has_fallen = -math.inf < rise < -_tolerance(lp)
            if last is not None and not has_fallen:
                here, there = objective.values(position), objective.values(last)
                level = level if np.allclose(here, there, 1e-5, 1e-5) else direction
    if level is not None:
        raise ModeError(
            f"There is no single finite mode: the density does not fall as the "
            f"{objective.culprit(level)} moves. Give it a proper prior that is not flat, or look "
            "for parameters that the data cannot tell apart."
        )
    return None


def _search_directions(
    position: np.ndarray, curvature: Curvature | None, units: np.ndarray
) -> Iterator[np.ndarray]:
    """The axes, the ray from the origin, and the direction of least curvature."""
    for i, x in enumerate(position):
        yield max(units[i], abs(x)) * np.eye(1, len(position), i)[0]
    if np.abs(position / units).max() > 1:
        yield position
    if curvature is not None:
        line = curvature.scale * curvature.vectors[:, 0]
        yield line / np.abs(line / units).max()


def _require_stationary(
    objective: LogDensity, position: np.ndarray, curvature: Curvature | None, scales: np.ndarray
) -> None:
    if not objective.uses_gradient:
        return
    lp, gradient = objective(position)
    step = curvature.newton_step(gradient) if curvature else scales**2 * gradient
    if not gradient @ step <= 100 * _tolerance(float(lp)):
        raise ModeError(
            f"The search for a mode did not converge: it stalled where the density still has a "
            f"slope in the {objective.culprit(gradient * step)}. The density may grow without "
            "bound, as when a hierarchical scale shrinks to zero. If instead it has a kink or a "
            "wall at its mode, use find_map with gradient=False."
        )


def _refuse_overflow(objective: LogDensity, position: np.ndarray) -> None:
    """Refuse a density that is still rising where a latent reaches the limits of floats."""
    for i in np.flatnonzero(np.abs(position) > math.log(OVERFLOW)):
        axis = np.sign(position) * (np.arange(len(position)) == i)
        step = 0.2 * abs(position[i]) * axis
        at_limit = not math.isfinite(objective.log_density(position + step)) or np.array_equal(
            objective.values(position), objective.values(position + step)
        )
        lp = objective.log_density(position)
        if at_limit and lp - objective.log_density(position - step) > 1:
            # Past a true mode that is merely large, such as a year, it falls before it overflows.
            ahead = (objective.log_density(position + step / distance) for distance in DISTANCES)
            if not any(-math.inf < x < lp - _tolerance(lp) for x in ahead):
                raise _unbounded_error(objective, axis)


def _unbounded_error(objective: LogDensity, direction: np.ndarray) -> ModeError:
    return ModeError(
        "There is no finite mode: the density grows without bound as the "
        f"{objective.culprit(direction)} moves. Sample the posterior instead, or use a prior that "
        "keeps it from there."
    )


def _tolerance(lp: float) -> float:
    """The change in log density that counts as none, allowing for rounding in a large sum."""
    return TOLERANCE + 1e-13 * abs(lp)


def _compile(inputs: Sequence[Node], outputs: Sequence[Node]) -> Callable[..., list[np.ndarray]]:
    program = Program(inputs, outputs, 0)
    xla.prepare()  # before the data start the backend
    with xla.double_precision():
        constants = jax.device_put(program.constants)
    examples = *(np.zeros(x.shape) for x in inputs), *constants
    function = functools.partial(Body.lower, program.body)
    run = xla.compile_function(function, *examples, one_kernel=True)

    def call(*vectors: Any) -> list[np.ndarray]:
        with xla.double_precision(), callbacks.original_errors():
            return [np.array(x) for x in run(*vectors, *constants)]

    return call
