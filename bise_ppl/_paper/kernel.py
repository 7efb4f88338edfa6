"""The estimate, its error and Proposition 1's bound for each target, as one traceable computation."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp

from bise_ppl._errors import BiseError
from bise_ppl._paper.inputs import PyTree, Samples
from bise_ppl._paper.policy import Policy, feedback_log_kappa, in_blocks
from bise_ppl.core import estimators
from bise_ppl.core.estimators import Array, log_sum

Balance = Callable[[PyTree, PyTree], Array]


class Estimate(NamedTuple):
    """What `estimate_array` returns: the numbers of `estimate`, as JAX arrays."""

    estimate: Array
    mcse: Array
    ess: Array
    mse_bound: Array


class Status(IntEnum):
    """Whether a target's results are valid, or else which input makes them NaN."""

    OK = 0
    BAD_SAMPLE = 1
    BAD_TARGET = 2
    BAD_BALANCE = 3
    BAD_KAPPA = 4


def evaluate(
    policy: Policy,
    method: str,
    balance: Balance | None,
    targets: PyTree,
    samples: Samples,
    baseline: Array,
    payment_bound: Array | None,
) -> tuple[Estimate, Array, Array]:
    """The results and the status of each target, and each sample's log density under its own θ_i."""
    targets, samples = jax.tree.map(jnp.asarray, (targets, samples))
    shape = samples.payments.shape[1:]
    payments = samples.payments.reshape(len(samples.payments), -1).astype(float).T
    baseline = jnp.broadcast_to(baseline, shape).reshape(-1).astype(float)
    if payment_bound is None:
        payment_bound = _root((payments**2).sum(0).max())
    radius = _root((baseline**2).sum()) + payment_bound

    past = (_by_sample(samples.thetas, samples), samples.actions, samples.states)
    log_own = in_blocks(lambda sample: policy.log_density(*sample), past)
    log_source = _log_mixture(policy, samples) if method == "mixture" else log_own
    bad_sample = ~jnp.isfinite(log_own).all()

    def one(theta: PyTree) -> tuple[Estimate, Array]:
        log_ratio = in_blocks(lambda sample: policy.log_density(theta, *sample), past[1:]) - log_source
        log_kappa = _log_kappa(policy, theta, samples)
        log_balance = _log_balance(method, balance, theta, samples)
        if log_balance is None:
            log_balance, log_size = -log_kappa, log_sum(-log_kappa)[0]
        else:
            log_size = estimators.log_effective_size(log_kappa, log_balance)
        weights = jnp.exp(estimators.log_weights(method, log_ratio, log_balance))
        value, error = _mean_and_error(method, weights, log_balance, payments, baseline)
        size = jnp.exp(log_size)
        if samples.states is not None:
            size = _seen_size(size, policy, theta, samples, weights, log_balance)
        result = Estimate(value.reshape(shape), error.reshape(shape), size, mse_bound(radius, size))
        # Each array is tested through its sum, which is NaN if any term is, and is cheaper than testing every
        # term.
        statuses = {
            Status.BAD_SAMPLE: bad_sample,
            Status.BAD_TARGET: ~(log_ratio.sum() < jnp.inf),
            Status.BAD_KAPPA: jnp.isnan(log_kappa.sum()),
            Status.BAD_BALANCE: jnp.isnan(log_size),
        }
        status = jnp.select(list(statuses.values()), [int(kind) for kind in statuses], int(Status.OK))
        return jax.tree.map(lambda x: x * jnp.where(status == 0, 1.0, jnp.nan), result), status

    # The targets are evaluated one at a time, so that memory does not grow with the grid.
    return *jax.lax.map(one, targets), log_own


def mse_bound(radius: Array, size: Array) -> Array:
    """Proposition 1's bound on the mean squared error: `radius² / size`.

    `radius` is `‖c‖ + sup‖d‖` for the baseline `c` and the payments `d`, and `size` is the effective size.
    """
    return jnp.where(size > 0, radius**2 / jnp.where(size > 0, size, 1.0), jnp.inf)


def _mean_and_error(
    method: str, weights: Array, log_balance: Array, payments: Array, baseline: Array
) -> tuple[Array, Array]:
    """The estimate `c + Σ w (d - c)`, for the baseline `c` and the payments `d`, and its standard error.

    The error is the root of the sum of squared differences between the terms and their expectations.
    """
    if method in estimators.USES_BASELINE:
        terms = weights * (payments - baseline[:, None])
        gain = terms.sum(-1)
        share = jnp.exp(estimators.normalized(log_balance))
        return baseline + gain, _root(((terms - share * gain[:, None]) ** 2).sum(-1))
    value = payments @ weights
    return value, _root((payments - value[:, None]) ** 2 @ weights**2)


def _root(square: Array) -> Array:
    """The square root, with a finite gradient at 0."""
    return jnp.where(square == 0, 0.0, jnp.sqrt(jnp.where(square == 0, 1.0, square)))


def _by_sample(by_source: PyTree, samples: Samples) -> PyTree:
    return by_source if samples.source is None else jax.tree.map(lambda x: x[samples.source], by_source)


def _log_kappa(policy: Policy, theta: PyTree, samples: Samples) -> Array:
    if samples.states is not None:
        return feedback_log_kappa(policy, theta, samples)
    return _by_sample(in_blocks(lambda past: policy.log_kappa(theta, past, None), samples.thetas), samples)


def _log_balance(method: str, balance: Balance | None, theta: PyTree, samples: Samples) -> Array | None:
    """Each sample's log balance `log q`, or NaN where `q` is outside [0, 1]. None means to use `1 / κ`."""
    if method in estimators.IGNORES_BALANCE:
        return jnp.zeros(len(samples.actions))
    if balance is None or method == "mixture":
        return None
    q = in_blocks(lambda theta_i: jnp.asarray(balance(theta, theta_i), float), samples.thetas)
    if q.size != len(q):
        raise BiseError(f"`balance` must return one number for one θ and one θ_i, not shape {q.shape[1:]}.")
    q = q.reshape(-1)
    log_q = jnp.where(q == 0, -jnp.inf, jnp.log(jnp.where(q == 0, 1.0, q)))
    return _by_sample(jnp.where(q <= 1 + 1e-6, log_q, jnp.nan), samples)


def _log_mixture(policy: Policy, samples: Samples) -> Array:
    """Each action's log density under the mixture of all the sources: `log mean_j φ(a_i; θ_j)`.

    The states' transition densities are left out. They are the same under every θ, so they cancel in a
    weight.
    """
    count, sources = len(samples.actions), len(jax.tree.leaves(samples.thetas)[0])
    uses = 1.0 if samples.source is None else jnp.bincount(samples.source, length=sources)

    def one(sample: PyTree) -> Array:
        each = in_blocks(lambda theta_j: policy.log_density(theta_j, *sample), samples.thetas)
        return log_sum(each + jnp.log(uses / count))[0]

    return jax.lax.map(one, (samples.actions, samples.states))


def _seen_size(
    size: Array, policy: Policy, theta: PyTree, samples: Samples, weights: Array, log_balance: Array
) -> Array:
    """The effective `size` for a policy whose actions depend on the state, where κ is only approximate.

    It is capped at Kish's size of the weights, and is 0 if κ is infinite along a trajectory that is used.
    """
    past = (_by_sample(samples.thetas, samples), samples.states)
    diverges = in_blocks(lambda sample: policy.log_kappa(theta, *sample), past) == jnp.inf
    seen = estimators.kish_size(weights)
    return jnp.where((diverges & (log_balance > -jnp.inf)).any(), 0.0, jnp.minimum(size, seen))
