"""The estimators of Wawrzyński and Pacut, as weights on the samples.

Every estimate is `c + Σ w_i (d_i - c)`, for sampled values `d` and a baseline `c`. The methods differ only in
`log w`, which they build from the log importance ratios `log r` and the log balance `log q`, a factor for how
much each sample counts. Samples are on the last axis. The formulas use the array's own namespace, so they run
on NumPy in float64 and pass through `jax.grad`.
"""

from typing import Any, Literal, get_args

from bise_ppl._errors import unknown_name

# An array of any library that has `__array_namespace__`: NumPy's, JAX's, or a JAX tracer. Their stubs do not
# agree on that protocol, so no narrower type passes for all of them.
Array = Any
Method = Literal["standard", "normalized", "balanced", "normalized_balanced", "mixture"]

METHODS: tuple[str, ...] = get_args(Method)
USES_BASELINE = ("standard", "balanced")
IGNORES_BALANCE = ("standard", "normalized")


def check_method(method: str) -> None:
    """Refuse a method that does not exist."""
    if not isinstance(method, str) or method not in METHODS:
        raise unknown_name("method", method, METHODS)


def log_sum(log_terms: Array) -> Array:
    """`log Σ exp` over the last axis, which is kept. An empty sum is `-inf`."""
    xp = log_terms.__array_namespace__()
    peak = xp.max(log_terms, axis=-1, keepdims=True)
    peak = xp.where(xp.isfinite(peak), peak, 0.0)
    total = xp.sum(xp.exp(log_terms - peak), axis=-1, keepdims=True)
    return xp.where(total == 0, -xp.inf, peak + xp.log(xp.where(total == 0, 1.0, total)))


def standard(log_ratio: Array) -> Array:
    """Eq. 4: `w = r / t`."""
    return log_ratio - log_ratio.__array_namespace__().log(float(log_ratio.shape[-1]))


def normalized(log_ratio: Array) -> Array:
    """Eq. 7: `w = r / Σ r`."""
    return log_ratio - log_sum(log_ratio)


def balanced(log_ratio: Array, log_balance: Array) -> Array:
    """Eqs. 8 and 11: `w = r q / Σ q`."""
    return log_ratio + log_balance - log_sum(log_balance)


def normalized_balanced(log_ratio: Array, log_balance: Array) -> Array:
    """Eq. 13: `w = r q / Σ r q`."""
    return normalized(log_ratio + log_balance)


def log_weights(method: str, log_ratio: Array, log_balance: Array) -> Array:
    """`log w` by `method`. For `"mixture"`, `log_ratio` is taken against the mixture of the sources."""
    if method == "standard":
        return standard(log_ratio)
    if method == "balanced":
        return balanced(log_ratio, log_balance)
    if method == "normalized_balanced":
        return normalized_balanced(log_ratio, log_balance)
    return normalized(log_ratio)


def kish_size(weights: Array, r_eff: Array = 1.0) -> Array:
    """Kish's effective size, `(Σ w)² / Σ w²`, where a sample is worth `r_eff` independent ones."""
    xp = weights.__array_namespace__()
    squares = xp.einsum(
        "...i,...i,...i->...", weights, weights, xp.broadcast_to(1 / r_eff, weights.shape[-1:])
    )
    return xp.sum(weights, axis=-1) ** 2 / xp.where(squares > 0, squares, 1.0)


def log_effective_size(log_kappa: Array, log_balance: Array, log_count: Array = 0.0) -> Array:
    """The log of Proposition 1's effective size, `(Σ n q)² / Σ n κ q²`, for sources of `n` samples each.

    At `q = 1/κ` that size is `Σ n/κ`.
    """
    xp = log_kappa.__array_namespace__()
    used = log_balance > -xp.inf
    mass = log_sum(log_count + log_balance)[..., 0]
    spread = log_sum(log_count + xp.where(used, log_kappa, 0.0) + 2 * log_balance)[..., 0]
    return 2 * mass - xp.where(mass > -xp.inf, spread, 0.0)
