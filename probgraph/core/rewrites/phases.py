"""The order in which the rules run."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Collection, Sequence

from probgraph.core.control_flow.loop import Loop
from probgraph.core.graph.node import Node
from probgraph.core.primitives.linalg.matrices import MatrixOp
from probgraph.core.rewrites import (
    algebra,
    dynamic_shapes,
    loop_cleanup,
    loop_memory,
    loop_motion,
    loop_tuning,
    spectral,
    stability,
)
from probgraph.core.rewrites.driver import Phase, rewrite

# This comes before folding, or log(1 + exp(800.0)) would be folded to infinity.
STABILISE = Phase(
    "stabilise",
    (
        dynamic_shapes.honour_length,
        algebra.broadcast_late,
        algebra.small_powers,
        algebra.double_negation,
        *stability.SCALAR_RULES,
        stability.inverse_to_solve,
        stability.log_determinant,
        stability.determinant_by_cholesky,
    ),
)
SIMPLIFY = Phase(
    "simplify",
    (
        algebra.drop_labels,
        dynamic_shapes.slide_window,
        *STABILISE.rules,
        algebra.fold_constants,
        algebra.merge_shape_changes,
        algebra.merge_slices,
        algebra.neutral_element,
        algebra.known_condition,
        algebra.known_branch,
        algebra.add_in_place,
        algebra.sum_into_product,
        loop_cleanup.drop_unused_loop_inputs,
        loop_cleanup.inline_loop_constants,
        loop_cleanup.merge_duplicate_loop_inputs,
        loop_cleanup.merge_equal_loop_outputs,
        loop_cleanup.drop_unused_loop_outputs,
        loop_cleanup.merge_loops,
    ),
)
# These come after merging, which has to see that two bodies and their steps are the same.
TRIM = Phase(
    "trim loops",
    (*SIMPLIFY.rules, loop_memory.run_needed_steps, loop_memory.keep_read_steps),
    needs=Loop,
)
MOVE = Phase(
    "move work out of loops",
    (
        *SIMPLIFY.rules,
        loop_motion.vectorise_map,
        loop_motion.hoist_loop_invariants,
        loop_motion.hoist_sequence_work,
        loop_motion.sink_accumulated_updates,
        loop_motion.sink_accumulated_products,
        loop_motion.sink_output_work,
    ),
    needs=Loop,
)
TUNE = Phase(
    "tune loops",
    (
        *SIMPLIFY.rules,
        loop_tuning.share_shifted_histories,
        loop_tuning.read_sequences_in_place,
        loop_tuning.add_state_last,
    ),
    needs=Loop,
)
# This only changes derivatives, so it runs when one is taken.
SMOOTH = Phase("matrix functions", (spectral.matrix_functions,), needs=MatrixOp)
FORGET = Phase("forget gradients", (algebra.drop_stop_gradient, algebra.drop_custom_gradient))

# These keep the graph's derivatives as well as its values, and leave its loops easy to merge.
PHASES = [STABILISE, SIMPLIFY]
# These are for a graph that will not be differentiated again.
FINAL_PHASES = [STABILISE, FORGET, SIMPLIFY, TRIM, MOVE, TUNE]

# What each rule that can be switched off does. The two of `dynamic_shapes` cannot be.
RULES = {
    rule.name: " ".join((rule.apply.__doc__ or "").split("\n\n")[0].split())
    for phase in FINAL_PHASES
    for rule in phase.rules
    if rule not in (dynamic_shapes.honour_length, dynamic_shapes.slide_window)
}
# Those that apply to loops alone, which a user can switch off together.
LOOP_RULES = frozenset(
    rule.name
    for phase in FINAL_PHASES
    for rule in phase.rules
    if rule.apply.__module__.startswith(f"{__package__}.loop_")
)


def stabilise(outputs: Sequence[Node]) -> list[Node]:
    """The graph with its unsafe formulas replaced."""
    return rewrite(outputs, [STABILISE])


def optimise(
    outputs: Sequence[Node],
    disabled: Collection[str] = (),
    fired: Counter[str] | None = None,
    *,
    final: bool = True,
) -> list[Node]:
    """The graph after every phase. Unless it is `final`, it can still be differentiated."""
    return rewrite(outputs, FINAL_PHASES if final else PHASES, disabled, fired)


def rule_names(names: str | Collection[str], known: Collection[str]) -> frozenset[str]:
    """The names that a user gave, checked. "all" stands for every rule, and "loops" for theirs."""
    names = [names] if isinstance(names, str) else names
    groups = {"all": known, "loops": LOOP_RULES}
    for name in set(names) - {*known, *groups}:
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The rules are {', '.join(known)}."
        raise ValueError(f"There is no rule named {name!r}. {hint}")
    return frozenset(rule for name in names for rule in groups.get(name, [name]))
