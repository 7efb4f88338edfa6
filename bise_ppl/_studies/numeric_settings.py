"""The settings that can be turned a little, and what the concrete model does when they are."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bise_ppl._errors import BiseError, unknown_name
from bise_ppl._model import coverage, density, elements, settings, written
from bise_ppl._model.inline import not_constant
from bise_ppl._model.program import Program
from bise_ppl._runs.pooled import SAMPLED, take
from bise_ppl._studies.focus import Focus, Names, listed
from bise_ppl._targets.block import Block
from bise_ppl._targets.change import as_python
from bise_ppl._targets.checks import check_unambiguous
from bise_ppl._targets.naming import dims_of_setting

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

    def element_names(self, focus: Focus) -> list[str]:
        """A name for each element, such as "scale[2]" or "b.scale[Ohio]"."""
        if not self.shape:
            return [self.name]
        labelled = [dim.words for dim in dims_of_setting(focus.program, self.name, focus.labels)]
        words = labelled or [list(map(str, range(size))) for size in self.shape]
        return [f"{self.name}[{', '.join(each)}]" for each in itertools.product(*words)]

    @property
    def nudged(self) -> np.ndarray:
        """A value close to the setting's own, that differs from it in every element."""
        return np.where(self.value == 0, 1e-4, self.value * 0.999).astype(self.value.dtype)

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
    found = moved(focus, numeric, numeric.nudged)
    if found is None:
        return bool(numeric.shape)
    return any(found.graph.ids.get(key) != graph.ids[key] for key in keys)


def _inline_priors(focus: Focus, arguments: list[NumericSetting]) -> list[str]:
    """The constants in the top-level priors. One that any of `arguments` sets is already covered by that."""
    program, x64 = focus.program, focus.program.graph.x64
    parameters, priors = written.of(program), program.parts.prior
    values = {
        name: value
        for name, value in written.constants(program).items()
        if parameters[name].site in priors
        and value.size <= LARGEST
        and settings.is_inline(program.spec.settings, name)
        # A bound has no derivative of this kind, and a matrix cannot change in one element alone.
        and parameters[name].parameter not in ("low", "high")
        and not parameters[name].is_joint
    }
    for numeric in arguments if values else ():
        other = moved(focus, numeric, numeric.nudged)
        after = {} if other is None else written.of_spec(other.spec, x64)
        values = {
            name: value
            for name, value in values.items()
            if name not in after or settings.same(value, after[name].value)
        }
    return list(values)


def chosen(focus: Focus, wrt: Names | None) -> list[NumericSetting]:
    """The numeric settings that `wrt` names, in a dict or at a site of that name too.

    Without `wrt` they are all the arguments that are not data, and the constants in the top-level priors.
    """
    program = focus.program
    dtype = np.float64 if program.graph.x64 else np.float32
    arguments = dict(settings.leaves(settings.arguments(program.spec.settings)))
    inline = {name: as_python(value * 1.0) for name, value in written.constants(program).items()}
    given = inline | arguments
    numerics = {name: _numeric_setting(name, value, dtype) for name, value in given.items()}
    usable = {name: numeric for name, numeric in numerics.items() if numeric is not None}
    if wrt is None:
        own = [usable[name] for name in arguments if name in usable and not _is_data(focus, usable[name])]
        return own + [usable[name] for name in _inline_priors(focus, own) if name in usable]
    found: dict[str, NumericSetting] = {}
    for wanted in listed(wrt, "wrt"):
        check_unambiguous(program, wanted)
        names = _named(wanted, arguments) or _named(wanted, inline)
        if not names and wanted in written.of(program):
            raise not_constant(wanted, written.of(program)[wanted].site)
        if not names:
            raise unknown_name("setting", wanted, given)
        if usable.keys().isdisjoint(names):
            raise BiseError(
                f"The setting {wanted!r} is not made of finite numbers, so it has no derivative. "
                "Compare its values with sweep()."
            )
        found |= {name: usable[name] for name in names if name in usable}
    return list(found.values())


def _named(wanted: str, known: Collection[str]) -> list[str]:
    """The setting `wanted`, or those inside it, or the array of which it is an element."""
    names = [name for name in known if f"{name}.".startswith(f"{wanted}.")]
    return names or [name for name in known if name == elements.whole(wanted)]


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
