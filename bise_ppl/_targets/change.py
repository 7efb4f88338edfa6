"""One target, as it differs from the runs."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, TypeGuard

import numpy as np
import pandas as pd
import xarray as xr

from bise_ppl._errors import BiseError
from bise_ppl._model.settings import Model, show

_PARTS = ("settings", "priors", "model", "powers", "row_weights")


def as_dict(value: object, name: str, example: str) -> dict[str, Any]:
    """A copy of the user's argument `name`, which must be a dict with string keys. None gives `{}`."""
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise BiseError(f"{name} must be a dict with names for keys, such as {example}, not {show(value)}.")
    return dict(value)


def as_names(value: Any, name: str) -> list[str]:
    """The user's argument `name`, which is one name or several, as a list without repeats."""
    names = list(value) if np.iterable(value) and not isinstance(value, str) else [value]
    if not all(isinstance(each, str) for each in names):
        raise BiseError(f"{name} must be a name or a list of names, not {show(value)}.")
    return list(dict.fromkeys(map(str, names)))


def is_number(value: object) -> TypeGuard[float]:
    """Whether `value` is one real number, and not a bool."""
    return isinstance(value, Real) and not isinstance(value, bool)


def is_count(value: object) -> TypeGuard[int]:
    """Whether `value` is one whole number, and not a bool."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def as_python(value: Any) -> Any:
    """A NumPy or JAX scalar as Python's own, which is what a model that branches on a setting expects."""
    return value.item() if getattr(value, "shape", None) == () and hasattr(value, "item") else value


def _as_weights(site: str, given: Any) -> Any:
    """The user's weights as floats. Labelled weights keep their labels until `Naming` aligns them."""
    try:
        if isinstance(given, list | tuple) and given and all(isinstance(each, pd.Series) for each in given):
            given = pd.concat(given, axis=1, ignore_index=True).T
        weights = np.asarray(given, float)
    except (TypeError, ValueError):
        raise BiseError(
            f"The row_weights of {site!r} must be an array of numbers, not {show(given)}."
        ) from None
    if not ((weights >= 0) & (weights < np.inf)).all():
        raise BiseError(f"The row_weights of {site!r} must all be finite, and 0 or more.")
    return given.astype(float) if isinstance(given, pd.Series | pd.DataFrame | xr.DataArray) else weights


@dataclass(frozen=True)
class Change:
    """What a target sets. The rest is inherited from the runs."""

    settings: Mapping[str, object] = field(default_factory=dict)
    priors: Mapping[str, object] = field(default_factory=dict)
    model: Model | None = None
    powers: Mapping[str, float] = field(default_factory=dict)
    row_weights: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        settings: object = None,
        priors: object = None,
        model: Model | None = None,
        powers: object = None,
        row_weights: object = None,
    ) -> "Change":
        """A change from the user's arguments."""
        powers = {
            name: as_python(power) for name, power in as_dict(powers, "powers", '{"prior": 0.5}').items()
        }
        for name, power in powers.items():
            if not is_number(power) or not 0 <= power < np.inf:
                hint = " A power for each row goes in row_weights=." if isinstance(power, Sized) else ""
                raise BiseError(
                    f"The power of {name!r} must be a number, 0 or more, not {show(power)}.{hint}"
                )
        if model is not None and not callable(model):
            raise BiseError(f"model must be a NumPyro model function, not {show(model)}.")
        settings = as_dict(settings, "settings", '{"scale": 2.0}')
        priors = as_dict(priors, "priors", '{"tau": dist.HalfNormal(3)}')
        given = as_dict(row_weights, "row_weights", '{"y": weights}')
        return cls(
            settings, priors, model, powers, {site: _as_weights(site, each) for site, each in given.items()}
        )

    @classmethod
    def read(cls, change: object, own_names: Sequence[str]) -> "Change":
        """Read a dict that holds settings, arguments of `reweight`, or both.

        `own_names` are the model's arguments. A key such as "priors" that is also one of them is read as a
        setting, unless the dict has a "settings" entry.
        """
        change = as_dict(change, "A change", '{"scale": 2.0} or {"priors": {"tau": dist.HalfNormal(3)}}')
        explicit = "settings" in change and "settings" not in own_names
        parts = {
            name: change.pop(name)
            for name in _PARTS
            if name in change and (explicit or name not in own_names)
        }
        return cls.of(**parts).then(cls(change))

    def then(self, other: "Change") -> "Change":
        """Both changes together. Where both set the same thing, the value in `other` is used."""
        return Change(
            {**self.settings, **other.settings},
            {**self.priors, **other.priors},
            other.model or self.model,
            {**self.powers, **other.powers},
            {**self.row_weights, **other.row_weights},
        )
