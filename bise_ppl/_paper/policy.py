"""A family of distributions as a policy: the density of an action, and the κ of one θ against another."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.equations import largest_array
from bise_ppl._model.parameters import are_valid
from bise_ppl._paper.inputs import PyTree, Samples
from bise_ppl._paper.kappa import log_kappa
from bise_ppl._paper.known_density import log_density
from bise_ppl.core.estimators import Array

# An intermediate array of `in_blocks` may hold at most this many numbers. That is 16 MB, which stays near a
# CPU's cache.
BLOCK = 2**21
# Where actions depend on states, κ for each half of the samples is computed along this many trajectories of
# the other half. The number is a judgement: the cost of κ grows in proportion to it, and noise in κ only
# makes the balance less than optimal.
REFERENCES = 32


@dataclass(frozen=True)
class Policy:
    """The density `φ(·; θ)` of one sample's action.

    In the methods, `states` is that sample's trajectory, or None if actions do not depend on a state.
    """

    family: Callable[..., Distribution]
    step_shape: tuple[int, ...]

    @classmethod
    def of(cls, family: Callable[..., Distribution], samples: Samples) -> "Policy":
        """The policy whose actions are shaped like those of `samples`."""
        return cls(family, samples.actions.shape[1 if samples.states is None else 2 :])

    def log_density(self, theta: PyTree, action: Array, states: PyTree | None) -> Array:
        """`log φ(action; θ)`, or NaN if θ gives the distribution an invalid parameter."""

        def step(action: Array, *state: PyTree) -> Array:
            distribution = self._distribution(theta, *state)
            value = log_density(distribution, action).sum()
            return jnp.where(are_valid(distribution), value, jnp.nan)

        return step(action) if states is None else jax.vmap(step)(action, states).sum()

    def log_kappa(self, theta: PyTree, theta_i: PyTree, states: PyTree | None) -> Array:
        """`log κ` (eq. 9). With `states`, it is the sum over the steps, as if the states were fixed."""

        def step(*state: PyTree) -> Array:
            # The family's constants are kept concrete, so that `log_kappa` can recognise a transform that the
            # target and the source share.
            with jax.ensure_compile_time_eval():
                target, source = self._distribution(theta, *state), self._distribution(theta_i, *state)
            return log_kappa(target, source).sum()

        return step() if states is None else jax.vmap(step)(states).sum()

    def _distribution(self, theta: PyTree, *state: PyTree) -> Distribution:
        distribution = self.family(theta, *state)
        if not isinstance(distribution, dist.Distribution):
            raise BiseError(
                f"`family` must return a NumPyro distribution, not {type(distribution).__name__}."
            )
        shape, batch_dim = self.step_shape, len(self.step_shape) - distribution.event_dim
        sizes = zip(distribution.batch_shape[::-1], shape[:batch_dim][::-1], strict=False)
        if (
            len(distribution.shape()) > len(shape)
            or shape[batch_dim:] != distribution.event_shape
            or any(ours not in (1, theirs) for ours, theirs in sizes)
        ):
            raise BiseError(
                f"`family` draws values of shape {distribution.shape()}, but one action"
                f"{' at one step' if state else ''} has shape {shape}. Reshape `actions` to agree."
            )
        return distribution.expand(shape[:batch_dim])


def feedback_log_kappa(policy: Policy, theta: PyTree, samples: Samples) -> Array:
    """An approximate `log κ` for each trajectory, where actions depend on states.

    The true κ depends on how states follow from actions, which is unknown. Multiplying the steps' κ along a
    sample's own trajectory would favour some of a policy's trajectories over others, which is a bias. So
    even-numbered samples use the trajectories of odd-numbered samples, and the reverse. Trajectories whose
    policy is near θ count most.
    """
    count = len(samples.actions)
    source = jnp.arange(count) if samples.source is None else samples.source

    @jax.checkpoint
    def along(states: PyTree) -> Array:
        return in_blocks(lambda theta_i: policy.log_kappa(theta, theta_i, states), samples.thetas)

    def from_half(lenders: Array) -> Array:
        table = jax.lax.map(along, jax.tree.map(lambda leaf: leaf[lenders], samples.states))
        diverges = table == jnp.inf
        # The log κ values are capped so that their squares fit in float32.
        table = jnp.where(diverges, 0.0, jnp.minimum(table, 1e15))
        nearness = jax.nn.softmax(-table[:, source[lenders]].mean(0))
        mean = nearness @ table
        # κ is a mean of exponentials, so its log exceeds the mean of the logs. If the logs were normal, the
        # correction would be half of their variance. They are skewed, and too small a κ costs far more than
        # too large a κ, so the correction used is four times as large.
        return jnp.where(diverges.any(0), jnp.inf, mean + 2 * nearness @ (table - mean) ** 2)

    pairs = 2 * np.linspace(0, count // 2 - 1, min(REFERENCES, count // 2)).astype(int)
    from_odd_and_even = jax.lax.map(from_half, np.stack([pairs + 1, pairs]))
    return from_odd_and_even[jnp.arange(count) % 2, source]


def in_blocks(function: Callable[[PyTree], Array], items: PyTree) -> Array:
    """`vmap(function)(items)`, computed in chunks if all at once would take too much memory."""
    # With `jit`, the function is traced only once for both the estimate of its size and the result.
    function = jax.jit(function)
    block = max(1, BLOCK // largest_array(function, jax.tree.map(lambda leaf: leaf[0], items)))
    if block >= len(jax.tree.leaves(items)[0]):
        return jax.vmap(function)(items)
    return jax.lax.map(function, items, batch_size=block)
