"""The posteriors in PyMC, compiled by Numba and sampled by nutpie with its default warm-up."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.transforms import Ordered

from benchmarks.nuts.hard import with_nutpie as hard
from benchmarks.nuts.posteriors import LOTKA_STEPS, PEER_STARTS, Data, runge_kutta_step
from benchmarks.nuts.worker import CHAINS, DRAWS, Cost, Fit


def eight_schools(data: Data) -> None:
    mu = pm.Normal("mu", 0, 5)
    tau = pm.HalfCauchy("tau", 5)
    z = pm.Normal("z", 0, 1, shape=data["J"])
    theta = pm.Deterministic("theta", mu + tau * z)
    pm.Normal("y", theta, data["sigma"], observed=data["y"])


def kidiq(data: Data) -> None:
    beta = pm.Flat("beta", shape=4)
    sigma = pm.HalfCauchy("sigma", 2.5)
    school, iq = data["mom_hs"], data["mom_iq"]
    mean = beta[0] + beta[1] * school + beta[2] * iq + beta[3] * school * iq
    pm.Normal("kid_score", mean, sigma, observed=data["kid_score"])


def diamonds(data: Data) -> None:
    x = data["X"][:, 1:] - data["X"][:, 1:].mean(axis=0)
    b = pm.Normal("b", 0, 1, shape=x.shape[1])
    intercept = pm.StudentT("Intercept", nu=3, mu=8, sigma=10)
    sigma = pm.HalfStudentT("sigma", nu=3, sigma=10)
    pm.Normal("Y", intercept + x @ b, sigma, observed=data["Y"])


def radon(data: Data) -> None:
    sigma_alpha = pm.HalfNormal("sigma_alpha", 1)
    sigma_y = pm.HalfNormal("sigma_y", 1)
    mu_alpha = pm.Normal("mu_alpha", 0, 10)
    beta = pm.Normal("beta", 0, 10, shape=2)
    alpha = mu_alpha + sigma_alpha * pm.Normal("z", 0, 1, shape=data["J"])
    slopes = beta[0] * data["log_uppm"] + beta[1] * data["floor_measure"]
    mean = alpha[data["county_idx"] - 1] + slopes
    pm.Normal("log_radon", mean, sigma_y, observed=data["log_radon"])


def irt(data: Data) -> None:
    sigma_theta = pm.HalfCauchy("sigma_theta", 2)
    sigma_a = pm.HalfCauchy("sigma_a", 2)
    sigma_b = pm.HalfCauchy("sigma_b", 2)
    mu_b = pm.Normal("mu_b", 0, 5)
    theta = pm.Normal("theta", 0, sigma_theta, shape=data["J"])
    a = pm.LogNormal("a", 0, sigma_a, shape=data["I"])
    b = pm.Normal("b", mu_b, sigma_b, shape=data["I"])
    pm.Bernoulli("y", logit_p=a[:, None] * (theta - b[:, None]), observed=data["y"])


def garch(data: Data) -> None:
    mu = pm.Flat("mu")
    alpha0 = pm.HalfFlat("alpha0")
    alpha1 = pm.Beta("alpha1", 1, 2)  # with beta1, flat on the triangle
    beta1 = pm.Uniform("beta1", 0, 1 - alpha1)

    def step(y: Any, variance: Any, mu: Any, alpha0: Any, alpha1: Any, beta1: Any) -> Any:
        return alpha0 + alpha1 * (y - mu) ** 2 + beta1 * variance

    first = _float(data["sigma1"] ** 2)
    later = _scan(step, [_float(data["y"][:-1])], [first], [mu, alpha0, alpha1, beta1])
    pm.Normal("y", mu, pt.sqrt(pt.concatenate([first[None], later])), observed=data["y"])


def arma(data: Data) -> None:
    mu = pm.Normal("mu", 0, 10)
    phi = pm.Normal("phi", 0, 2)
    theta = pm.Normal("theta", 0, 2)
    sigma = pm.HalfCauchy("sigma", 2.5)

    def step(surprise: Any, last_error: Any, theta: Any) -> Any:
        return surprise - theta * last_error

    last_y = pt.concatenate([mu[None], data["y"][:-1]])
    errors = _scan(step, [data["y"] - mu - phi * last_y], [_float(0)], [theta])
    pm.Potential("y", pm.logp(pm.Normal.dist(0, sigma), errors))


def hmm(data: Data) -> None:
    rows = [pm.Dirichlet(name, np.ones(2)) for name in ("theta1", "theta2")]
    mu = pm.Normal("mu", [3, 10], 1, transform=Ordered(positive=True))
    log_emissions = pm.logp(pm.Normal.dist(mu, 1), data["y"][:, None])

    def step(log_emission: Any, forward: Any, log_moves: Any) -> Any:
        return pt.logsumexp(forward[:, None] + log_moves, 0) + log_emission

    forward = _scan(step, [log_emissions[1:]], [log_emissions[0]], [pt.log(pt.stack(rows))])
    pm.Potential("y", pt.logsumexp(forward[-1]))


def gauss_mix(data: Data) -> None:
    mu = pm.Normal("mu", 0, 2, shape=2, transform=Ordered(), initval=[-1.0, 1.0])
    sigma = pm.HalfNormal("sigma", 2, shape=2)
    theta = pm.Beta("theta", 5, 5)
    first, second = (pm.logp(pm.Normal.dist(mu[k], sigma[k]), data["y"]) for k in (0, 1))
    pm.Potential("y", pt.logaddexp(pt.log(theta) + first, pt.log(1 - theta) + second))


def gp_pois(data: Data) -> None:
    rho = pm.Gamma("rho", 25, 4)
    alpha = pm.HalfNormal("alpha", 2)
    z = pm.Normal("z", 0, 1, shape=data["N"])
    gaps = data["x"][:, None] - data["x"]
    covariance = alpha**2 * pt.exp(-(gaps**2) / (2 * rho**2)) + 1e-10 * np.eye(data["N"])
    f = pm.Deterministic("f", pt.linalg.cholesky(covariance) @ z)
    pm.Poisson("k", pt.exp(f), observed=data["k"])


def lotka(data: Data) -> None:
    theta = pm.TruncatedNormal("theta", [1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05], lower=0)
    z_init = pm.LogNormal("z_init", np.log(10), 1, shape=2)
    sigma = pm.LogNormal("sigma", -1, 1, shape=2)

    def derivative(u: Any, v: Any, a: Any, b: Any, c: Any, d: Any) -> tuple[Any, Any]:
        return (a - b * v) * u, (d * u - c) * v

    rates = [theta[k] for k in range(4)]
    z = pt.stack(_solve(derivative, [z_init[0], z_init[1]], rates, data["N"], LOTKA_STEPS), 1)
    pm.LogNormal("y_init", pt.log(z_init), sigma, observed=data["y_init"])
    pm.LogNormal("y", pt.log(z), sigma, observed=data["y"])


def sir(data: Data) -> None:
    beta = pm.TruncatedNormal("beta", 2, 1, lower=0)
    gamma = pm.TruncatedNormal("gamma", 0.4, 0.5, lower=0)
    phi_inv = pm.Exponential("phi_inv", 5)
    pm.Deterministic("r0", beta / gamma)

    def derivative(s: Any, i: Any, contact: Any, gamma: Any) -> tuple[Any, Any]:
        infections = contact * i * s
        return -infections, infections - gamma * i

    start = [_float(data["population"] - 1), _float(1)]
    rates = [beta / data["population"], gamma]
    _, infected = _solve(derivative, start, rates, len(data["counts"]), data["steps_per_day"])
    pm.NegativeBinomial("counts", mu=infected, alpha=1 / phi_inv, observed=data["counts"])


def _float(value: Any) -> Any:
    return pt.as_tensor(np.asarray(value, dtype=np.float64))


def _scan(step: Callable[..., Any], sequences: Any, start: Any, constants: Any, **more: Any) -> Any:
    return pytensor.scan(
        step, sequences, start, constants, strict=True, return_updates=False, **more
    )


def _solve(
    derivative: Callable[..., Any], start: list[Any], rates: list[Any], periods: int, steps: int
) -> list[Any]:
    """Each state at times 1 to `periods`, with `steps` steps from one to the next."""

    def step(*arguments: Any) -> tuple[Any, ...]:
        state, rates = arguments[: len(start)], arguments[len(start) :]
        return runge_kutta_step(lambda *y: derivative(*y, *rates), state, 1 / steps)

    paths = _scan(step, [], start, rates, n_steps=periods * steps)
    return [path[steps - 1 :: steps] for path in paths]


def model_of(posterior: str) -> Callable[[Data], None]:
    return globals().get(posterior) or getattr(hard, posterior)


def fit(
    posterior: str,
    data: Data,
    seed: int,
    chains: int = CHAINS,
    draws: int = DRAWS,
    on_compiled: Callable[[], None] = lambda: None,
    **options: Any,
) -> Fit:
    with pm.Model() as model:
        model_of(posterior)(data)
    started = time.perf_counter()
    names = [variable.name for variable in model.unobserved_RVs]
    start = {name: np.array(x) for name, x in PEER_STARTS.get(posterior, {}).items()}
    fixed = {"initial_points": start, "jitter_rvs": set()} if start else {}
    program = nutpie.compile_pymc_model(model, var_names=names, **fixed)
    program.initial_point_func(seed)  # compiled at its first call, which is no part of sampling
    on_compiled()
    compiled = time.perf_counter()
    sampler = nutpie.sample(
        program,
        draws=draws,
        chains=chains,
        seed=seed,
        save_warmup=False,
        progress_bar=False,
        blocking=False,
        **options,
    )
    sampler._sampler.wait(None)  # the public `wait` also makes the result, which is not sampling
    cost = Cost(compiled - started, time.perf_counter() - compiled)
    return Fit(sampler.wait(), lambda: cost)
