"""How a request's targets are to be analysed."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from bise_ppl._engine.groups import check as check_groups
from bise_ppl._engine.quantities import Function
from bise_ppl._errors import BiseError, unknown_name
from bise_ppl._model.settings import show
from bise_ppl._targets.change import as_dict
from bise_ppl._types import Shape
from bise_ppl.core import estimators

# A `probe=` budget over this many gradients is refused as a likely typing error, since it is over 10,000
# times the default.
MOST_GRADIENTS = 10**9

# Either one number for all the quantities, or a dict of numbers by the name of the quantity.
ByName = float | Mapping[str, float]
Baseline = ArrayLike | Mapping[str, ArrayLike]


def whole_number(value: object, option: str, least: int) -> int:
    """The user's `option`, which must be an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise BiseError(f"{option} must be a whole number, {least} or more, not {show(value)}.")
    return int(value)


def _flag(value: object, option: str) -> bool:
    if not isinstance(value, np.bool_ | Integral) or value not in (0, 1):
        raise BiseError(f"{option} must be True or False, not {show(value)}.")
    return bool(value)


def _as_written(value: object) -> object:
    """Convert a NumPy or JAX scalar to the Python number that it prints as. Other values are unchanged.

    So a float32 0.9 becomes 0.9, and not 0.8999999762.
    """
    if getattr(value, "shape", None) != () or not isinstance(getattr(value, "dtype", None), np.dtype):
        return value
    scalar = np.asarray(value)[()]
    return float(str(scalar)) if isinstance(scalar, np.floating) else np.asarray(value).item()


def _by_name(given: object, option: str, kind: str, least: float) -> ByName:
    def number(value: object) -> float:
        value = _as_written(value)
        if not isinstance(value, int | float) or isinstance(value, bool) or not least < value < np.inf:
            raise BiseError(
                f"{option} must be a {kind} number, or a dict of them by name, not {show(given)}."
            )
        return float(value)

    if isinstance(given, Mapping):
        return {name: number(value) for name, value in as_dict(given, option, '{"mu": 0.01}').items()}
    return number(given)


@dataclass(frozen=True)
class Options:
    """The options that all calls share, under their public names. Any of the wrong type is refused.

    Two are not public. `names` are the sites to summarise, or None for all. With `evidence=False`, a result
    has no Bayes factors, and no evidence ratio that would take bridge sampling.
    """

    method: str = "normalized_balanced"
    baseline: Baseline = 0.0
    _: KW_ONLY
    names: Sequence[str] | None = None
    fn: Function | None = None
    predict: Mapping[str, object] | None = None
    groups: Sequence[str] = ()
    evidence: bool = True
    moment_match: bool = False
    transport: bool | str = False
    probe: bool | int = True
    seed: int = 0
    ci_prob: float | None = None
    mcse: ByName | None = None
    threshold: ByName | None = None
    progress_bar: bool = True
    client: object = None

    def __post_init__(self) -> None:
        estimators.check_method(self.method)
        if self.fn is not None and not callable(self.fn):
            raise BiseError(
                f"fn must be a function of one draw, such as lambda d: d['mu'] > 0, not {show(self.fn)}."
            )
        if self.client is not None and not hasattr(self.client, "scatter"):
            raise BiseError(f"client must be a dask.distributed.Client, not {show(self.client)}.")
        if getattr(self.client, "status", None) == "closed":
            raise BiseError("The Dask client is closed. Make the call while it is open.")
        if self.predict is not None:
            object.__setattr__(self, "predict", as_dict(self.predict, "predict", '{"x": new_x, "y": None}'))
        plain = {
            "seed": whole_number(_as_written(self.seed), "seed", 0),
            "moment_match": _flag(self.moment_match, "moment_match"),
            "progress_bar": _flag(self.progress_bar, "progress_bar"),
            "transport": self._plain_transport(),
            "probe": self._plain_probe(),
            "ci_prob": self._plain_ci_prob(),
            "groups": self._plain_groups(),
        }
        if self.mcse is not None:
            plain["mcse"] = _by_name(self.mcse, "mcse", "positive", 0.0)
        if self.threshold is not None:
            plain["threshold"] = _by_name(self.threshold, "threshold", "finite", -np.inf)
        for name, value in plain.items():
            object.__setattr__(self, name, value)

    def _plain_groups(self) -> tuple[str, ...]:
        groups = check_groups(self.groups)
        if "predictions" in groups and not self.predict:
            raise BiseError('The group "predictions" needs predict=, such as {"x": new_x, "y": None}.')
        # With `predict=`, the resampled quantities are split between the groups "posterior" and
        # "predictions", at the same draws. So asking for the first brings the second too.
        return check_groups([*groups, "predictions"]) if self.predict and "posterior" in groups else groups

    def _plain_transport(self) -> object:
        transport = _as_written(self.transport)
        if not isinstance(transport, bool | str) or transport not in (True, False, "always"):
            raise BiseError(f'transport must be True, False or "always", not {show(transport)}.')
        return transport

    def _plain_probe(self) -> object:
        probe = _as_written(self.probe)
        if not isinstance(probe, int) or probe < 0:
            raise BiseError(f"probe must be True, False or a number of gradients, not {show(probe)}.")
        if probe > MOST_GRADIENTS:
            raise BiseError(f"probe={probe:,} is too many. The most gradients allowed is {MOST_GRADIENTS:,}.")
        return probe

    def _plain_ci_prob(self) -> object:
        prob = _as_written(self.ci_prob)
        if prob is not None and not (isinstance(prob, float) and 0 < prob < 1):
            raise BiseError(f"ci_prob must lie between 0 and 1, such as 0.95, not {show(prob)}.")
        return prob

    def baselines(self, shapes: Mapping[str, Shape]) -> np.ndarray:
        """The `baseline` option as one flat array, with a value for each element of each quantity."""
        given = self.baseline if isinstance(self.baseline, Mapping) else dict.fromkeys(shapes, self.baseline)
        parts = [np.zeros(0)]
        for name, shape in shapes.items():
            try:
                baseline = np.asarray_chkfinite(given.get(name, 0.0), float)
                parts.append(np.broadcast_to(baseline, shape).ravel())
            except (TypeError, ValueError):
                raise BiseError(
                    f"The baseline for {name!r} must be finite, and fit its shape, {shape}."
                ) from None
        return np.concatenate(parts)

    def check_baseline(self, shapes: Mapping[str, Shape]) -> None:
        """Refuse a baseline that does not fit the quantities."""
        if isinstance(self.baseline, Mapping):
            for name in sorted(self.baseline.keys() - shapes.keys()):
                raise unknown_name("site", name, shapes)
        self.baselines(shapes)
