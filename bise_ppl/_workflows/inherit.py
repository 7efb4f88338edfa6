"""A change applied to the runs' model: what it leaves out is inherited, and what it gets wrong is refused."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bise_ppl._errors import BiseError, unknown_name
from bise_ppl._model import coverage, program, settings
from bise_ppl._model.execute import Spec
from bise_ppl._model.program import Program
from bise_ppl._model.settings import Model, Settings
from bise_ppl._pool.table import Table
from bise_ppl._workflows.design import Change


def _for_model(table: Table, model: Model, given: set[str]) -> Settings:
    """The runs' settings that another model takes, beside its own defaults."""
    run = table.runs[0]
    old, new = (inspect.signature(each).parameters for each in (run.model, model))
    inherited = {
        name: value for name, value in run.settings.items() if name in new or settings.takes_any_name(model)
    }
    bound = model.keywords if isinstance(model, functools.partial) else {}
    for name in inherited.keys() & old.keys() & new.keys() - given - bound.keys():
        at_default = settings.same(inherited[name], old[name].default)
        if (
            at_default
            and new[name].default is not new[name].empty
            and not settings.same(inherited[name], new[name].default)
        ):
            raise BiseError(
                f"The runs left {name!r} at its default, {settings.show(inherited[name])}, and the new model's default "
                f"is {settings.show(new[name].default)}. Say in the settings which you mean."
            )
    return settings.bind(model, (), dict.fromkeys(given & new.keys()) | inherited | bound)


def spec_of(table: Table, change: Change, *, fill: bool = False) -> Spec:
    """The target that `change` asks for. With `fill`, a dict inherits the keys that it leaves out."""
    spec, model = table.program.spec, change.model or table.program.spec.model
    values = spec.settings if change.model is None else _for_model(table, model, set(change.settings))
    for name, value in change.settings.items():
        nested = isinstance(values.get(name.partition(".")[0]), dict)
        if name not in values and not nested and not settings.takes_any_name(model):
            raise unknown_name("setting", name, dict(settings.leaves(values)))
        values = settings.assign(values, name, settings.fill(value, values.get(name)) if fill else value)
    given = [*dict(settings.leaves(change.settings)), *getattr(change.model, "keywords", ())]
    for name, row in table.differing.items():
        needed = change.model is None or name.partition(".")[0] in values
        if needed and not any(
            f"{name}.".startswith(f"{other}.") or other.startswith(f"{name}.") for other in given
        ):
            shown = ", ".join(list(dict.fromkeys(map(settings.show, row)))[:8])
            raise BiseError(f"The runs differ in {name!r} ({shown}), so the target must set it.")
    return Spec(model, values, spec.params, change.priors)


def program_of(table: Table, change: Change, traced: Mapping[str, Any] | None = None) -> Program:
    """The target, traced for the pool's draws. What the model raises passes through."""
    source = table.program

    def trace(spec: Spec) -> Program:
        return program.trace(spec, source.latents, source.graph.x64, source=source, traced=traced)

    try:
        found = trace(spec_of(table, change))
    except (LookupError, TypeError, AttributeError):
        # A dict may have left out keys that the model needs, or pandas data may have reached JAX.
        spec = spec_of(table, change, fill=True)
        found = trace(replace(spec, settings=settings.unlabelled(spec.settings, frames=False)))
    if change.model is not None:
        for name in sorted(set(found.named("latent")) ^ set(source.named("latent"))):
            raise BiseError(
                f"model= needs the same latent sites as the runs, but only one of the two has {name!r}"
            )
    coverage.check_masks(found, source)
    return found


def _without(values: Settings, names: list[str], prefix: str = "") -> Settings:
    kept = {name: value for name, value in values.items() if f"{prefix}{name}" not in names}
    return {
        name: _without(value, names, f"{prefix}{name}.") if type(value) is dict else value
        for name, value in kept.items()
    }


def idle_names(table: Table, target: Program) -> list[str]:
    """Keys of `**kwargs` or of a dict that the runs did not have and that change nothing: misspellings, likely."""
    known = [name for run in table.runs for name, _ in settings.leaves(run.settings)]
    new = [
        name
        for name, _ in settings.leaves(target.spec.settings)
        if name not in known + settings.names_of(target.spec.model)
    ]
    if not new:
        return []
    bare = replace(target.spec, settings=_without(target.spec.settings, new))
    try:
        ids = program.trace(bare, target.latents, target.graph.x64, source=table.program).graph.ids
    except Exception:
        return []
    return new if ids == target.graph.ids else []
