"""Choosing vectorized chains, and the options that they share with threads."""

import numpy as np
import pytest
from scipy import special, stats

import probgraph as pg
from benchmarks.nuts.posteriors import Moments
from probgraph import distributions as dist
from probgraph.inference.mcmc.backends import layout
from tests.inference.mcmc import models
from tests.inference.mcmc.models import sample, unchecked


def test_auto_keeps_threads_on_a_cpu_unless_an_option_needs_vectorized_chains():
    assert layout.layout_of("nuts", 512) is None
    for options in {"devices": 1}, {"dtype": np.float32}, {"superchains": 2}:
        assert layout.layout_of("nuts", 4, **options).mesh.size == 1


def test_auto_vectorizes_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(layout, "is_accelerated", lambda: True)
    assert layout.layout_of("nuts", 4)[1:] == ("chains", "float64", None)
    assert layout.layout_of("slice", 4) is None
    assert layout.layout_of("nuts", 4, chain_method="threads") is None
    assert layout.layout_of("nuts", 4, threads=2) is None


@pytest.mark.parametrize(("chains", "usual"), [(256, 16), (512, 16), (100, 10), (7, 7), (2, 2)])
def test_chees_has_about_the_root_of_its_chains_as_superchains(chains, usual):
    assert layout.layout_of("chees", chains).superchains == usual


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chain_method": "parallel"}, "chain_method must be one of 'auto', 'threads'"),
        ({"chain_method": "threads", "devices": 2}, "devices= .* chain_method='threads' rules"),
        ({"chain_method": "threads", "sampler": "chees"}, "chees.* rules out"),
        ({"chain_method": "vectorized", "threads": 2}, "threads= rules out"),
        ({"sampler": "slice", "dtype": "float32"}, "float32.* sampler='slice' rules out"),
        ({"sampler": "numpyro", "devices": 2}, "sampler='numpyro' rules out"),
        ({"split": "data"}, "needs devices="),
        ({"split": "rows", "devices": 2}, "split must be one of"),
        ({"dtype": "float16"}, "dtype must be one of"),
        ({"devices": 5}, "devices must be from 1 to 4"),
        ({"superchains": 3}, "divide the 4 chains"),
        ({"sampler": "chees", "chains": 1}, "needs several"),
        ({"sampler": "chees", "leapfrog_steps": 3}, "no meaning"),
        ({"sampler": "chees", "init": [{}] * 256}, "there are 16 superchains"),
    ],
)
def test_contradictory_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pg.sample(models.logistic(), **options)


def test_too_many_chains_are_refused_before_sampling():
    with pytest.raises(MemoryError, match="1000000 chains"):
        sample(models.schools(), 10**6, chains=10**6)


@pytest.mark.slow(optimised=False)
class TestRuns:
    OPTIONS = {"chains": 5, "devices": 2}  # noqa: RUF012

    def test_the_result_has_the_form_of_a_threaded_one(self, capsys):
        ours = sample(models.logistic(), progress=True, **self.OPTIONS)
        assert "Sampling: 100%" in capsys.readouterr().err
        theirs = sample(models.logistic(), chains=5, chain_method="threads")
        assert set(theirs.attrs) < set(ours.attrs)
        for name, x in theirs["sample_stats"].data_vars.items():
            own = ours["sample_stats"][name]
            assert (own.shape, own.dtype) == (x.shape, x.dtype)
        assert ours.attrs["warmup_draws"] < 300

    def test_target_ess_gives_the_draws_of_a_longer_run(self):
        idata = sample(models.logistic(), 50, target_ess=2000, **self.OPTIONS)
        assert pg.summary(idata)["ess_bulk"].min() >= 2000
        longer = sample(models.logistic(), idata["posterior"].sizes["draw"], **self.OPTIONS)
        np.testing.assert_array_equal(idata["posterior"]["a"], longer["posterior"]["a"])

    def test_each_chain_starts_at_its_init_and_keeps_a_given_step(self):
        options = {"init": [{"a": a} for a in range(5)], "step_size": 1e-6, "max_tree_depth": 10}
        idata = unchecked(models.logistic(), 1, warmup=0, **options | self.OPTIONS)
        np.testing.assert_allclose(idata["posterior"]["a"][:, 0], range(5), atol=0.01)
        assert (idata["sample_stats"]["step_size"] == 1e-6).all()

    def test_with_no_warm_up_the_step_is_guessed(self):
        idata = unchecked(models.logistic(), 100, warmup=0, **self.OPTIONS)
        assert idata["sample_stats"]["acceptance_rate"].mean() > 0.3

    def test_var_names_and_log_likelihood_choose_what_is_kept(self):
        both = unchecked(models.logistic(), 5, log_likelihood=True, **self.OPTIONS)
        a, b = (both["posterior"][name].values[..., None] for name in "ab")
        expected = stats.bernoulli.logpmf(models.DEATHS, special.expit(a + b * models.DOSES))
        np.testing.assert_allclose(both["log_likelihood"]["y"], expected, 1e-9)
        one = unchecked(models.logistic(), 5, var_names=["b"], **self.OPTIONS)
        assert list(one["posterior"].data_vars) == ["b"]

    @pytest.mark.long
    def test_a_numpy_function_is_called_for_each_chain(self):
        m = pg.Model()
        pull = pg.wrap_numpy(lambda x: -0.5 * (x - 2) ** 2, vjp=lambda g, y, x: (g * (2 - x),))
        m.factor("pull", pull(m.latent("x", dist.Normal(0, 1))))
        idata = unchecked(m, 150, chains=3, warmup=30, metric="diagonal")
        models.assert_right(idata, {"x": Moments(1, 0.5**0.5)})

    @pytest.mark.long
    def test_superchains_share_their_starts(self):
        options = {
            "chains": 6,
            "superchains": 2,
            "warmup": 0,
            "step_size": 1e-9,
            "sampler": "chees",
        }
        first = unchecked(models.logistic(), 1, max_tree_depth=1, **options)["posterior"]["a"]
        groups = first.values.reshape(2, 3)
        assert np.ptp(groups, axis=1).max() < 1e-6 < np.ptp(groups)

    @pytest.mark.long
    def test_a_model_with_no_finite_start_is_blamed(self):
        m = pg.Model()
        m.factor("wall", pg.log(-1 - m.latent("x", dist.Normal(0, 1)) ** 2))
        with pytest.raises(ValueError, match=r"chain 0 found no start .* 'wall'"):
            sample(m, sampler="chees", chains=4, metric="unit")
