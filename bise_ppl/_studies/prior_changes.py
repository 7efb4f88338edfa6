"""How to widen or move each top-level prior.

A prior is changed through its inline settings: the constants written in it, such as "tau.scale".
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpyro import distributions as dist

from bise_ppl._model import settings, written
from bise_ppl._model.program import Program
from bise_ppl._model.written import InlineSetting

Values = dict[str, np.ndarray]

# To widen a prior by some factor, each of these parameters is multiplied by that factor raised to the power
# given here. Other parameters do not change.
_SPREAD = {"scale": 1, "scale_tril": 1, "covariance_matrix": 2, "precision_matrix": -2, "rate": -1}
# The variance of these families is about inversely proportional to their concentration. So they are widened
# by scaling the concentration, which leaves the mean alone.
_CONCENTRATED = (dist.Beta, dist.Dirichlet, dist.LKJ, dist.LKJCholesky, dist.VonMises)
# The sd of each family at a scale of 1. For any other family, `_sd` uses a factor of 1.
_SD = {dist.Laplace: math.sqrt(2), dist.Logistic: math.pi / math.sqrt(3), dist.Gumbel: math.pi / math.sqrt(6)}
# A uniform prior between these bounds is flat over all the values of a probability, a correlation or an
# angle. A wider prior would have no meaning, and a narrower one would rule values out.
_WHOLE_RANGES = [(0, 1), (-1, 1), (-math.pi, math.pi), (0, 2 * math.pi)]


@dataclass(frozen=True)
class PriorChange:
    """A way to change the prior of `site` by a single amount. `family` is that prior as text.

    If `kind` is "scale", the amount is a factor on the prior's spread, and 1 changes nothing. If it is
    "location", the amount is a shift in prior sds, and 0 changes nothing.
    """

    site: str
    kind: Literal["scale", "location"]
    family: str
    _values: Callable[[float], Values]

    def settings(self, amount: float) -> dict[str, np.ndarray | float]:
        """The inline settings that change the prior by `amount`."""
        return {
            name: value if np.ndim(value) else float(value) for name, value in self._values(amount).items()
        }

    @property
    def setting(self) -> str | None:
        """The name of the setting that changes, for a sweep's axis. None if it is an array, or several."""
        (name, value), *others = self._values(1.0).items()
        return None if others or np.ndim(value) else name


def _single(value: np.ndarray) -> np.ndarray:
    """The single number that a vector repeats, as `jnp.ones(n)` does, or else `value` unchanged."""
    return value.flat[0] if value.ndim == 1 and len(np.unique(value)) == 1 else value


def _scaling(own: Mapping[str, InlineSetting], values: Values) -> Callable[[float], Values] | None:
    """A function from a factor to the settings that multiply a prior's spread by that factor.

    `own` holds the prior's inline settings, and `values` their values. None means that none sets the spread.
    """
    names = {each.parameter: name for name, each in own.items()}
    family = next(iter(own.values())).family
    if family is dist.Uniform:
        low, high = values[names["low"]], values[names["high"]]
        if not low.any():
            # `Uniform(0, 100)` is the prior of a scale, whose lower bound must stay where it is.
            return lambda factor: {names["high"]: high * factor}
        middle, half = (low + high) / 2, (high - low) / 2
        return lambda factor: {names["low"]: middle - half * factor, names["high"]: middle + half * factor}
    if issubclass(family, _CONCENTRATED):
        powers = {name: -2 for name, each in own.items() if each.parameter.startswith("concentration")}
    else:
        powers = {name: _SPREAD[each.parameter] for name, each in own.items() if each.parameter in _SPREAD}
        # NumPyro calls the scale of an inverse gamma its rate.
        powers = dict.fromkeys(powers, 1) if family is dist.InverseGamma else powers
        # A multivariate normal keeps its Cholesky factor beside the matrix that it was given. Only the factor
        # is scaled, since both describe the same spread.
        powers = {names["scale_tril"]: 1} if "scale_tril" in names else powers
    if not powers:
        return None
    return lambda factor: {name: values[name] * float(factor) ** power for name, power in powers.items()}


def _sd(own: Mapping[str, InlineSetting], values: Values) -> np.ndarray | None:
    """The sd of a prior that has a location, before any truncation or transform.

    Where the family has no known sd, its scale is used instead.
    """
    by_parameter = {each.parameter: values[name] for name, each in own.items()}
    df = by_parameter.get("df", np.array(np.inf))
    heavy = np.where(df > 2, (1 - 2 / np.where(df > 2, df, np.inf)) ** -0.5, 1.0)
    if "scale_tril" in by_parameter:
        return _single(np.linalg.norm(by_parameter["scale_tril"], axis=-1) * heavy)
    if "scale" in by_parameter:
        return by_parameter["scale"] * heavy * _SD.get(next(iter(own.values())).family, 1.0)
    return None


def _values(own: Mapping[str, InlineSetting]) -> Values:
    return {name: _single(np.asarray(each.value, float)) for name, each in own.items()}


def _is_flat(own: Mapping[str, InlineSetting]) -> bool:
    """Whether a prior is uniform over one of the `_WHOLE_RANGES`."""
    uniform = [each for each in own.values() if each.family is dist.Uniform]
    bounds = {each.parameter: np.asarray(each.value) for each in uniform}
    return len(bounds) == len(own) and any(
        np.allclose(bounds["low"], low) and np.allclose(bounds["high"], high) for low, high in _WHOLE_RANGES
    )


def _of_site(site: str, own: Mapping[str, InlineSetting]) -> list[PriorChange]:
    values = _values(own)
    shown = ", ".join(f"{each.parameter}={settings.show(values[name])}" for name, each in own.items())
    family = f"{next(iter(own.values())).distribution}({shown})"
    scaling, sd = _scaling(own, values), _sd(own, values)
    changes = [] if scaling is None else [PriorChange(site, "scale", family, scaling)]
    locations = [name for name, each in own.items() if each.parameter == "loc"]
    if len(locations) == 1 and sd is not None:
        (name,) = locations
        changes.append(PriorChange(site, "location", family, lambda shift: {name: values[name] + shift * sd}))
    return changes


def location_sd(program: Program, name: str) -> np.ndarray | None:
    """The sd of the prior whose location is the inline setting `name`. None for any other setting."""
    parameters = written.of(program)
    if name not in parameters or parameters[name].parameter != "loc":
        return None
    site = parameters[name].site
    own = {other: each for other, each in parameters.items() if each.site == site}
    is_simple = sum(each.parameter == "loc" for each in own.values()) == 1
    if not is_simple or site not in program.parts.prior or any(each.value is None for each in own.values()):
        return None
    return _sd(own, _values(own))


def prior_changes(program: Program) -> tuple[list[PriorChange], dict[str, str]]:
    """The ways to change the top-level priors, and a dict of why each other site's prior cannot change."""
    changes, skipped = [], {}
    for site in program.parts.prior:
        own = {name: each for name, each in written.of(program).items() if each.site == site}
        if any(not settings.is_inline(program.spec.settings, name) for name in own):
            skipped[site] = "an argument of the model has the same name"
        elif program.sites[site].flat:
            skipped[site] = "its prior is flat"
        elif not own:
            skipped[site] = "its prior has no parameters"
        elif any(each.value is None for each in own.values()):
            skipped[site] = "the parameters of its prior are not constants"
        elif _is_flat(own):
            skipped[site] = "its prior is flat over the whole range of a probability, correlation or angle"
        else:
            found = _of_site(site, own)
            changes += found
            if not found:
                skipped[site] = "its prior has no scale and no location"
    return changes, skipped
