"""The two rules for Gaussian effects, what a sampler asks of them, and the ways to apply them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from probgraph.ppl.spec.variables import Term

INTEGRATE, WHITEN = "integrate_effects", "whiten_effects"
RULES = {
    INTEGRATE: "Integrate Gaussian effects out of a normal likelihood, and draw them afterwards.",
    WHITEN: "Sample Gaussian effects in coordinates whitened by their approximate conditional.",
}


class Policy(NamedTuple):
    """What a sampler asks of the rewrite.

    Attributes:
        min_size: The fewest effects of known scale that it would rather not sample.
        max_steps: The longest loop that a factorisation may add.
        for_leverages: Whether a block is wanted for its determinant, and not to sample less.
            Then no scale need be unknown and no latent need be left, and it has no closed form.
    """

    min_size: int = 100
    max_steps: float = math.inf
    for_leverages: bool = False


class Attempt(NamedTuple):
    """One way to treat a block.

    Attributes:
        exact: The terms that are Gaussian, and taken as they are.
        approximated: The others. With none, the block is integrated out.
        max_cost: What it may add to a gradient.
        max_steps: The longest loop that it may add.
        max_unsplit_cost: What it may add if its first level could be a block by itself.
        is_closed_form: Whether to spare the pass over the rows, at the price of some digits.
        diagonal: The approximated terms of which it leaves out what links two entries.
    """

    exact: Sequence[Term]
    approximated: Sequence[Term]
    max_cost: float
    max_steps: float
    max_unsplit_cost: float = math.inf
    is_closed_form: bool = False
    diagonal: Sequence[Term] = ()
