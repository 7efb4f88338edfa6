"""The paper's estimators on known densities: `estimate` with labels and checks, and `estimate_array`."""

import inspect
from collections.abc import Callable

import jax
import numpy as np
import numpyro.distributions as dist
import xarray as xr
from numpy.typing import ArrayLike
from numpyro.distributions import Distribution

from bise_ppl import _thresholds as thresholds
from bise_ppl._errors import BiseError, warn_unreliable
from bise_ppl._jaxpr.versions import is_traced
from bise_ppl._paper.eager import evaluate_in_float64
from bise_ppl._paper.inputs import (
    PyTree,
    Samples,
    named_leaves,
    read_constants,
    read_samples,
    read_targets,
)
from bise_ppl._paper.kappa import NOT_INTEGRABLE
from bise_ppl._paper.kernel import Balance, Estimate, Status, evaluate
from bise_ppl._paper.policy import Policy
from bise_ppl.core.estimators import IGNORES_BALANCE, Array, Method, check_method

NO_SAMPLE = "no sample is left"
NO_BOUND = "an infinite or overflowing κ leaves the error unbounded"
TOO_FEW = "too few effective samples"


def estimate(
    family: Callable[..., Distribution],
    theta: PyTree,
    thetas: PyTree,
    actions: ArrayLike,
    payments: ArrayLike,
    *,
    method: Method = "normalized_balanced",
    baseline: ArrayLike = 0,
    balance: Balance | None = None,
    payment_bound: float | None = None,
    states: PyTree | None = None,
) -> xr.Dataset:
    """Estimate the expected payment under `family(theta)`, from actions that were drawn under other θ.

    Parameters
    ----------
    family : callable
        `family(theta)` is the NumPyro distribution of one action. Batch dimensions are independent parts of
        the action, such as the steps of a trajectory. With `states`, `family(theta, state)` is the
        distribution of one step's action.
    theta : array or pytree of arrays
        The target: shaped like one θ_i, or with one more leading axis for a grid.
    thetas : array or pytree of arrays
        The θ_i under which each action was drawn, with the samples on the first axis.
    actions : array
        Shape `(sample, ...)`, or `(sample, step, ...)` with `states`.
    payments : array
        What each action earned: shape `(sample,)`, or `(sample, ...)` for a vector.
    method : {"normalized_balanced", "balanced", "normalized", "standard", "mixture"}
        The paper's eq. 13, 8, 7 or 4, or eq. 7 against the mixture of all the sources. The mixture takes
        one density for each sample and each distinct θ_i.
    baseline : float or array
        The constant `c` of `"standard"` and `"balanced"`. It cancels from the other estimates.
    balance : callable, optional
        `balance(theta, theta_i)` is a sample's `q`, from 0 to 1. The default is `1 / κ`, which gives a
        sample with infinite κ no weight. Only the two balanced methods use it.
    payment_bound : float, optional
        The largest norm that a payment can have. The default is the largest seen.
    states : array or pytree of arrays, optional
        For a feedback policy, the state in which each action was taken: shape `(sample, step, ...)`. κ is
        then approximated along other trajectories, and so are `ess` and `mse_bound`.

    Returns
    -------
    xarray.Dataset
        With the dim `theta` for a grid, and `payment` for a vector.

        - `estimate`, and its standard error `mcse`. Both are NaN if no sample has any weight.
        - `ess`: the paper's effective size `(Σ q)² / Σ κ q²`, which is `Σ 1/κ` at the default balance.
        - `mse_bound`: Proposition 1's `(‖baseline‖ + payment_bound)² / ess`. It is proved for `"standard"`
          and `"balanced"` where no θ_i depends on earlier actions, and is a guide otherwise.
        - `reliable`: whether `ess` is over 100. If not, `reason` says why.

    Warns
    -----
    UnreliableWarning
        Once, if any target is not reliable.

    See Also
    --------
    estimate_array : The same numbers inside `jax.jit`, `vmap` and `grad`.

    Examples
    --------
    The chance that an action is positive is Φ(θ): 0.5 at θ = 0, and 0.84 at θ = 1.

    >>> import numpy as np
    >>> import numpyro.distributions as dist
    >>> import bise_ppl as bise
    >>> rng = np.random.default_rng(0)
    >>> thetas = rng.uniform(-10, 10, size=100_000)
    >>> actions = rng.normal(thetas)
    >>> result = bise.estimate(lambda theta: dist.Normal(theta, 1), [0.0, 1.0], thetas, actions, actions > 0)
    >>> result["estimate"].values.round(1)
    array([0.5, 0.8])
    """
    _check_functions(family, method, balance, states)
    samples = read_samples(thetas, actions, payments, states)
    targets, is_grid = read_targets(theta, samples.thetas)
    constants = read_constants(baseline, payment_bound, samples.payments)
    _check_values(targets, samples, *constants)
    result, statuses, log_own = evaluate_in_float64(family, method, balance, targets, samples, *constants)
    _raise_on_status(statuses, log_own, targets)
    reasons = _reasons(result)
    _warn(reasons, method, targets)
    dataset = _label(result, reasons, targets).assign_attrs(method=method)
    return dataset if is_grid else dataset.isel(theta=0)


def estimate_array(
    family: Callable[..., Distribution],
    theta: PyTree,
    thetas: PyTree,
    actions: ArrayLike,
    payments: ArrayLike,
    *,
    method: Method = "normalized_balanced",
    baseline: ArrayLike = 0,
    balance: Balance | None = None,
    payment_bound: float | None = None,
    states: PyTree | None = None,
) -> Estimate:
    """`estimate` as plain arrays, for use inside `jax.jit`, `vmap` and `grad`.

    It works in JAX's current precision and never warns, so read `ess`. Wrong shapes are an error. Wrong
    values, such as an action that its own θ_i cannot produce, give NaN, and `estimate` names them.

    Parameters
    ----------
    family, theta, thetas, actions, payments, method, baseline, balance, payment_bound, states
        As for `estimate`. JAX must be able to trace `family` and `balance`.

    Returns
    -------
    namedtuple
        `estimate`, `mcse`, `ess` and `mse_bound`, as JAX arrays with the grid's axis first. Gradients
        include the change of the balance with θ, except where κ is numerical. They do not see a support
        that moves with θ.

    Examples
    --------
    The slope of Φ(θ) at 0 is 0.4.

    >>> import jax
    >>> import numpy as np
    >>> import numpyro.distributions as dist
    >>> import bise_ppl as bise
    >>> rng = np.random.default_rng(0)
    >>> thetas = rng.uniform(-10, 10, size=100_000)
    >>> actions = rng.normal(thetas)
    >>> def value(theta):
    ...     return bise.estimate_array(dist.Normal, theta, thetas, actions, actions > 0).estimate
    >>> print(f"{jax.jit(jax.grad(value))(0.0):.1f}")
    0.4
    """
    _check_functions(family, method, balance, states)
    samples = read_samples(thetas, actions, payments, states)
    targets, is_grid = read_targets(theta, samples.thetas)
    constants = read_constants(baseline, payment_bound, samples.payments)
    result, _, _ = evaluate(Policy.of(family, samples), method, balance, targets, samples, *constants)
    return result if is_grid else Estimate(*(field[0] for field in result))


def _check_functions(family: object, method: str, balance: object, states: PyTree | None) -> None:
    check_method(method)
    _check_call("family", family, ("theta",) if states is None else ("theta", "state"))
    if balance is not None:
        _check_call("balance", balance, ("theta", "theta_i"))


def _check_call(name: str, function: object, arguments: tuple[str, ...]) -> None:
    call = f"{name}({', '.join(arguments)})"
    if not callable(function) or isinstance(function, dist.Distribution):
        raise BiseError(f"`{name}` must be a function, `{call}`, not {type(function).__name__}.")
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError as error:
        hint = " It takes a state if, and only if, `states` is given." if name == "family" else ""
        raise BiseError(f"`{name}` cannot be called as `{call}`: {error}.{hint}") from None
    except ValueError:  # Some built-in functions have no signature to check.
        pass


def _check_values(targets: PyTree, samples: Samples, baseline: Array, payment_bound: Array | None) -> None:
    finite = named_leaves(actions=samples.actions, payments=samples.payments, baseline=baseline)
    # A θ or a state is checked only for NaN, because it may be infinite on purpose, like the logit of a
    # forbidden action.
    others = named_leaves(theta=targets, thetas=samples.thetas, states=samples.states)
    if any(is_traced(leaf) for _, leaf in finite + others):
        raise BiseError("`estimate` cannot run inside `jit`, `vmap` or `grad`. Use `estimate_array` there.")
    unusable = [(name, ~np.isfinite(leaf)) for name, leaf in finite]
    unusable += [(name, np.isnan(leaf)) for name, leaf in others]
    for name, bad in unusable:
        if bad.any():
            index = np.argwhere(np.atleast_1d(bad))[0, 0]
            raise BiseError(f"`{name}` is not finite at index {index}. Mend that value, or leave it out.")
    largest = np.linalg.norm(samples.payments.reshape(len(samples.payments), -1).astype(float), axis=1).max()
    if payment_bound is not None and not payment_bound >= largest * (1 - 1e-6):
        raise BiseError(
            f"`payment_bound` is {payment_bound}, but a payment has norm {largest:.6g}. Raise the bound."
        )


def _raise_on_status(statuses: Array, log_own: Array, targets: PyTree) -> None:
    if not statuses.any():
        return
    first, sample = np.flatnonzero(statuses)[0], np.argmin(np.isfinite(log_own))
    where = _name(targets, int(first))
    if np.isnan(log_own[sample]):
        raise BiseError(f"`thetas` gives `family` an invalid parameter at sample {sample}. Check its range.")
    messages = {
        Status.BAD_SAMPLE: f"Action {sample} has log density {log_own[sample]} under its own θ_i, so it "
        "was not drawn from it, or it was rounded to the edge of the support. Check that `actions` and "
        "`thetas` line up, and pass the actions as drawn, before any clipping.",
        Status.BAD_TARGET: f"`family` has an invalid parameter or an infinite density at {where}. Check it.",
        Status.BAD_BALANCE: f"`balance` is not between 0 and 1 at {where}. Scale it into that range.",
        Status.BAD_KAPPA: f"At {where}, {NOT_INTEGRABLE}",
    }
    raise BiseError(messages[Status(statuses[first])])


def _reasons(result: Estimate) -> Array:
    empty = np.isnan(result.estimate).reshape(len(result.ess), -1).any(1)
    return np.select(
        [empty, result.ess == 0, result.ess.round(6) <= thresholds.LEAST_ESS],
        [NO_SAMPLE, NO_BOUND, TOO_FEW],
        "",
    )


def _warn(reasons: Array, method: str, targets: PyTree) -> None:
    failed = np.flatnonzero(reasons != "")
    if not len(failed):
        return
    where = _name(targets, int(failed[0]))
    if len(reasons) == 1:
        subject = f"The estimate at {where} is unreliable"
    else:
        subject = f"{len(failed)} of {len(reasons)} targets are unreliable (the first is {where})"
    remedy = "Add samples drawn nearer the target, from a source at least as wide"
    if method in IGNORES_BALANCE:
        remedy += ", or use a balanced method, which distant samples do not harm"
    warn_unreliable(f"{subject}: {'; '.join(np.unique(reasons[failed]))}. {remedy}.")


def _is_scalar(targets: PyTree) -> bool:
    return isinstance(targets, np.ndarray) and targets.ndim == 1


def _name(targets: PyTree, index: int) -> str:
    if _is_scalar(targets):
        return f"theta = {targets[index]:g}"
    return "theta" if len(jax.tree.leaves(targets)[0]) == 1 else f"theta[{index}]"


def _label(result: Estimate, reasons: Array, targets: PyTree) -> xr.Dataset:
    rank = result.estimate.ndim - 1
    dims = ["theta", *(["payment"] if rank == 1 else [f"payment_dim_{i}" for i in range(rank)])]
    variables = {**result._asdict(), "reliable": reasons == "", "reason": reasons}
    return xr.Dataset(
        {name: (dims[: values.ndim], values) for name, values in variables.items()},
        coords={"theta": targets} if _is_scalar(targets) else None,
    )
