"""Which of a model's settings have derivatives."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bise_ppl._errors import BiseError, unknown_name
from bise_ppl._model import elements, settings, written
from bise_ppl._model.inline import not_constant
from bise_ppl._model.program import Program
from bise_ppl._studies.arguments import listed
from bise_ppl._studies.focus import Focus
from bise_ppl._targets.checks import check_unambiguous
from bise_ppl._targets.naming import dims_of_setting
from bise_ppl._types import Names

# An array with more elements than this is assumed to be data, and is differentiated only if `wrt` names it.
# The limit is a judgement: most regressions have fewer prior scales, and each adds a line to the result.
LARGEST = 64
# In a dict of slopes by quantity, this is the key for the slopes of the log density.
DENSITY = "\0density"
Slopes = dict[str, np.ndarray]


class NoDerivative(Exception):
    """Raised for a setting that has no derivative. The message says why."""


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

    def like(self, value: np.ndarray) -> object:
        """`value` in the form in which the setting was given, since a model may look at its type."""
        value = value.reshape(self.shape)
        if isinstance(self.given, list | tuple):
            return getattr(self.given, "_make", type(self.given))(value.tolist())
        if hasattr(self.given, "__array_namespace__") and not isinstance(self.given, np.generic):
            return self.given.__array_namespace__().asarray(value)
        return value if self.shape else value.item()


def moved(focus: Focus, numeric: NumericSetting, value: np.ndarray) -> Program | None:
    """The target's model with one setting changed to `value`, as an ordinary untraced number.

    None means that the model raises an error there, or that its sites or their shapes change.
    """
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
    """Whether a setting is a size: it has a whole element that `moved` can neither raise nor lower by 1.

    A smaller step would not show this. NumPyro takes a plate of 7.99 as 8 elements, with scaled densities.
    """
    units = np.eye(numeric.value.size, dtype=numeric.value.dtype)[numeric.value == np.round(numeric.value)]
    return any(
        all(moved(focus, numeric, numeric.value + sign * unit) is None for sign in (1, -1)) for unit in units
    )


def _is_data(focus: Focus, numeric: NumericSetting) -> bool:
    """Whether an argument of the model looks like data.

    It does if it is large, if a site observes it, or if the likelihood uses it and it has one entry per row.
    """
    if numeric.value.size > LARGEST:
        return True
    program, graph = focus.program, focus.program.graph
    likelihood = [("term", site) for site in program.parts.likelihood]
    # Where discrete sites are summed out, the likelihood is a single number. So the sites' own shapes are
    # also read, to find the number of rows.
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


def _prior_constants(program: Program) -> dict[str, np.ndarray]:
    """The inline settings of the top-level priors."""
    parameters = written.of(program)
    return {
        name: value
        for name, value in written.constants(program).items()
        if parameters[name].site in program.parts.prior and settings.is_inline(program.spec.settings, name)
    }


def _set_by(focus: Focus, argument: NumericSetting) -> set[str]:
    """The inline settings of the top-level priors that the model computes from one of its arguments."""
    other = moved(focus, argument, argument.nudged)
    before, after = _prior_constants(focus.program), {} if other is None else written.constants(other)
    return {name for name in before.keys() & after.keys() if not np.array_equal(before[name], after[name])}


def by_default(focus: Focus) -> list[NumericSetting]:
    """The settings that are differentiated by default.

    These are the model's arguments that are not data, and the constants in the top-level priors that do not
    come from any of those arguments.
    """
    program, parameters = focus.program, written.of(focus.program)
    usable = _numeric(program)
    arguments = [
        numeric
        for name, numeric in usable.items()
        if not settings.is_inline(program.spec.settings, name) and not _is_data(focus, numeric)
    ]
    # Bounds are left out because the covariance formula for a derivative does not hold for them. Simplexes
    # and matrices are left out because none of their elements can change by itself.
    constants = [
        name
        for name in _prior_constants(program)
        if name in usable
        and not program.sites[parameters[name].site].flat
        and usable[name].value.size <= LARGEST
        and parameters[name].parameter not in ("low", "high")
        and not parameters[name].is_joint
    ]
    covered = {name for numeric in arguments if constants for name in _set_by(focus, numeric)}
    return arguments + [usable[name] for name in constants if name not in covered]


def _as_setting(constant: np.ndarray) -> float | np.ndarray:
    """A constant from a prior, as floats. A large array that repeats one number becomes that number."""
    is_one_number = not constant.ndim or (constant.size > LARGEST and len(np.unique(constant)) == 1)
    return float(constant.flat[0]) if is_one_number else constant.astype(float)


def _given(program: Program) -> tuple[dict[str, object], dict[str, object]]:
    """A model's arguments, with nested ones by their dotted names, and its inline settings."""
    inline: dict[str, object] = {
        name: _as_setting(value)
        for name, value in written.constants(program).items()
        if settings.is_inline(program.spec.settings, name)
    }
    return dict(settings.leaves(settings.arguments(program.spec.settings))), inline


def _numeric(program: Program) -> dict[str, NumericSetting]:
    """The settings that are made of finite numbers."""
    arguments, inline = _given(program)
    dtype, found = np.float64 if program.graph.x64 else np.float32, {}
    for name, given in (inline | arguments).items():
        try:
            value = np.asarray(given)
        except (ValueError, TypeError):
            continue
        if value.dtype.kind in "fiu" and value.size and np.isfinite(value).all():
            found[name] = NumericSetting(name, given, value.astype(dtype).ravel())
    return found


def named(program: Program, wrt: Names) -> list[NumericSetting]:
    """The numeric settings that `wrt` names. The name of a dict or a site selects all that are inside it."""
    (arguments, inline), usable = _given(program), _numeric(program)
    found: dict[str, NumericSetting] = {}
    for wanted in listed(wrt, "wrt"):
        check_unambiguous(program, wanted)
        names = _matching(wanted, arguments) or _matching(wanted, inline)
        if not names and wanted in written.of(program):
            raise not_constant(wanted, written.of(program)[wanted].site)
        if not names:
            raise unknown_name("setting", wanted, inline | arguments)
        if usable.keys().isdisjoint(names):
            raise BiseError(
                f"The setting {wanted!r} is not made of finite numbers, so it has no derivative. "
                "Compare its values with sweep()."
            )
        found |= {name: usable[name] for name in names if name in usable}
    return list(found.values())


def _matching(wanted: str, known: Collection[str]) -> list[str]:
    """The setting `wanted`, or those inside it, or the array of which it is an element."""
    names = [name for name in known if f"{name}.".startswith(f"{wanted}.")]
    return names or [name for name in known if name == elements.whole(wanted)]
