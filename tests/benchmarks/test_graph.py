import numpy as np
import pytest

from benchmarks.graph.__main__ import agree, measure, table


@pytest.mark.slow
@pytest.mark.parametrize("case", ["filter", "gru-5", "convnet"])
def test_probgraph_and_jax_solve_the_same_problem(case):
    ours, theirs = (measure(library, case, 120) for library in ("probgraph", "jax"))
    assert agree(ours["results"], theirs["results"])


def test_a_wrong_or_missing_result_does_not_count():
    right = [np.array(2.0), np.array([1.0, 3.0])]
    assert agree([x * (1 + 1e-12) for x in right], right)
    for wrong in right[:1], [right[0], right[1] + 1e-6], [right[0], right[1] * np.nan]:
        assert not agree(wrong, right)
    runs = {"filter": {"jax": [{"call": 3}, {"call": 2}], "peer": [{"fault": "fails"}]}}
    assert list(table(runs, "call", "ms", 1))[-1] == "| filter | 2 | fails |"
