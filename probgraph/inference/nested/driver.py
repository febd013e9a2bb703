"""Nested sampling from start to finish."""

from __future__ import annotations

from collections.abc import Callable

from probgraph.inference.nested.outcome import Outcome
from probgraph.inference.nested.problem import Problem
from probgraph.inference.nested.settings import Settings


def run_nested(
    problem: Problem, settings: Settings, *, on_compile: Callable[[], object] | None = None
) -> Outcome:
    """Integrate the likelihood of `problem` over the unit cube.

    A budget or Ctrl-C returns what there is, with `stopped` saying so. Nothing is warned of here.

    Args:
        problem: The likelihood.
        settings: The options.
        on_compile: Called just before XLA first compiles, if it has to.

    Raises:
        ValueError: If no draw of the prior has a likelihood above zero, or one is infinite.
    """
    raise NotImplementedError("the sampler that fills an Outcome is not written yet")
