"""The settings that can be turned a little, and what the concrete model does when they are."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bise_ppl._errors import BiseError, unknown_name
from bise_ppl._model import coverage, density, elements, settings
from bise_ppl._model.program import Program
from bise_ppl._runs.pooled import SAMPLED, take
from bise_ppl._studies.focus import Focus, Names, listed
from bise_ppl._targets.block import Block

# An array with more elements than this is data.
LARGEST = 64
# Among slopes by quantity, the key for those of the log density.
DENSITY = "\0density"
Slopes = dict[str, np.ndarray]


class NoDerivative(Exception):
    """Why a setting has no derivative to give."""


class NotContinuous(NoDerivative):
    """The model does not run at nearby values of a setting."""


@dataclass(frozen=True)
class NumericSetting:
    """A numeric setting as it was `given`, and its elements as a flat `value` in the model's precision."""

    name: str
    given: Any
    value: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        """The setting's shape."""
        return np.shape(self.given)

    @property
    def whole(self) -> bool:
        """Whether it was given as whole numbers, which may be counts, sizes or indices."""
        return np.asarray(self.given).dtype.kind in "iu"

    @property
    def labels(self) -> list[str]:
        """A name for each element, such as "scale[2]"."""
        return [f"{self.name}{list(index) or ''}" for index in np.ndindex(self.shape)]

    def like(self, value: np.ndarray) -> Any:
        """`value` in the form in which the setting was given, since a model may look at its type."""
        value = value.reshape(self.shape)
        if isinstance(self.given, list | tuple):
            return getattr(self.given, "_make", type(self.given))(value.tolist())
        if hasattr(self.given, "__array_namespace__") and not isinstance(self.given, np.generic):
            return self.given.__array_namespace__().asarray(value)
        return value if self.shape else value.item()


def _numeric_setting(name: str, given: Any, dtype: Any) -> NumericSetting | None:
    try:
        value = np.asarray(given)
    except (ValueError, TypeError):
        return None
    if value.dtype.kind not in "fiu" or not value.size or not np.isfinite(value).all():
        return None
    return NumericSetting(name, given, value.astype(dtype).ravel())


def moved(focus: Focus, numeric: NumericSetting, value: np.ndarray) -> Program | None:
    """The concrete model with one setting at `value`, if it runs there with the same sites."""
    others = {
        name: each for name, each in focus.change.settings.items() if elements.whole(name) != numeric.name
    }
    change = replace(focus.change, settings=others | {numeric.name: numeric.like(value)})
    try:
        found = focus.sample.problem.trace(change)
    except Exception:
        return None
    shapes = [{name: site.shape for name, site in each.sites.items()} for each in (found, focus.program)]
    return found if shapes[0] == shapes[1] else None


def is_size(focus: Focus, numeric: NumericSetting) -> bool:
    """Whether a setting holds a whole number that the model's shapes rest on.

    A small step cannot tell: NumPyro takes a plate of 7.99 as 8 elements, with their densities scaled.
    """
    units = np.eye(numeric.value.size, dtype=numeric.value.dtype)[numeric.value == np.round(numeric.value)]
    return any(
        all(moved(focus, numeric, numeric.value + sign * unit) is None for sign in (1, -1)) for unit in units
    )


def _is_data(focus: Focus, numeric: NumericSetting) -> bool:
    """Whether a setting is observed, or is large, or has a row for each row of a likelihood that reads it."""
    if numeric.value.size > LARGEST:
        return True
    program, graph = focus.program, focus.program.graph
    likelihood = [("term", site) for site in program.parts.likelihood]
    # Where discrete sites are summed out the likelihood is one number, and only the sites show its rows.
    shapes = [graph.shapes[key].shape for key in likelihood]
    shapes += [program.sites[site].shape for site in program.named("observed", "factor", "enumerated")]
    keys = [key for key in graph.keys("observed") if graph.shapes[key].shape == numeric.shape]
    if numeric.shape and numeric.shape[:1] in {shape[:1] for shape in shapes}:
        keys += likelihood
    if not keys:
        return False
    found = moved(focus, numeric, numeric.value * 0.999 + 1e-4)
    if found is None:
        return bool(numeric.shape)
    return any(found.graph.ids.get(key) != graph.ids[key] for key in keys)


def chosen(focus: Focus, wrt: Names | None) -> list[NumericSetting]:
    """The numeric settings that `wrt` names, in a dict of that name too, or else all that are not data."""
    dtype = np.float64 if focus.program.graph.x64 else np.float32
    given = dict(settings.leaves(focus.program.spec.settings))
    numerics = {
        name: numeric for name, value in given.items() if (numeric := _numeric_setting(name, value, dtype))
    }
    if wrt is None:
        return [numeric for numeric in numerics.values() if not _is_data(focus, numeric)]
    found: dict[str, NumericSetting] = {}
    for wanted in listed(wrt, "wrt"):
        names = [name for name in given if f"{name}.".startswith(f"{wanted}.")]
        names = names or [name for name in given if name == elements.whole(wanted)]
        if not names:
            raise unknown_name("setting", wanted, given)
        if numerics.keys().isdisjoint(names):
            raise BiseError(
                f"The setting {wanted!r} is not made of finite numbers, so it has no derivative. "
                "Compare its values with sweep()."
            )
        found |= {name: numerics[name] for name in names if name in numerics}
    return list(found.values())


def _check_support(focus: Focus, other: Program) -> None:
    """The mass that a moving bound sweeps up or lets go is no part of `Cov(f, d log p)`."""
    few = take(focus.draws, np.linspace(0, focus.count - 1, SAMPLED).astype(int))
    for target, run in ((other, focus.program), (focus.program, other)):
        for site in coverage.widened(target, run, run.graph, few, focus.memory, {}):
            raise NoDerivative(f"it moves a bound of the support of {site!r}")


def difference(focus: Focus, numeric: NumericSetting, value: np.ndarray) -> Slopes | None:
    """What changes at each draw when a setting goes to `value`. None where the model is invalid."""
    other, memory = moved(focus, numeric, value), focus.memory
    if other is None:
        return None
    _check_support(focus, other)
    new, old = other.graph, focus.program.graph
    change = density.log_density(other.density(), focus.program.density(), focus.draws, memory)
    if not np.isfinite(change).any():
        return None
    found = {DENSITY: change[:, None]}
    if any(new.ids.get(key) != old.ids[key] for key in old.keys("value")):
        own, base = focus.quantities_of(Block(np.zeros(1, int), other)), focus.quantities
        names = [
            name for name in focus.values if own.graph.ids["value", name] != base.graph.ids["value", name]
        ]
        for name, values in own.at(names, focus.draws, memory, {}).items():
            found[name] = np.subtract(values.reshape(focus.count, -1), focus.values[name], dtype=float)
    return found
