from benchmarks.bridge import report


def run(sampler, posterior, seconds, rate, faults=()):
    names = {"sampler": sampler, "posterior": posterior, "faults": faults}
    return names | {"total_time": seconds, "bulk_per_second": rate}


def test_ratios_count_only_where_both_fits_are_right():
    text = report(
        [
            (run("imported", "a", 2, 50), run("numpyro-dense", "a", 8, 100)),
            (run("imported", "b", 1, 900), run("numpyro-dense", "b", 9, 1, ["mu has R-hat 2"])),
        ]
    )
    assert "| a (dense) | - | 2.0 | 8.0 | 4.00 | 50 | 100 | 0.50 |" in text
    assert "| b (dense) | - | 1.0 | 9.0* | - | 900 | 1* | - |" in text
    assert "| Geometric mean of 1 |  |  |  | 4.00 |  |  | 0.50 |" in text
    assert "* numpyro-dense on b: mu has R-hat 2" in text
