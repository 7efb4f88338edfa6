"""A change applied to the runs' model: what it leaves out is inherited, and what it gets wrong is refused."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bise_ppl._errors import BiseError, NeedsFreshDraws, UnknownName, unknown_name
from bise_ppl._model import coverage, elements, program, settings
from bise_ppl._model.execute import Spec
from bise_ppl._model.program import Program
from bise_ppl._model.settings import Model, Settings
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._targets.change import Change


def _for_model(pooled: PooledDraws, model: Model, given: set[str]) -> Settings:
    """The runs' settings that another model takes, beside its own defaults."""
    run = pooled.runs[0]
    old, new, names = settings.defaults_of(run.model), settings.defaults_of(model), settings.names_of(model)
    inherited = {
        name: value for name, value in run.settings.items() if name in names or settings.takes_any_name(model)
    }
    bound = model.keywords if isinstance(model, functools.partial) else {}
    for name in inherited.keys() & old.keys() & new.keys() - given - bound.keys():
        if settings.same(inherited[name], old[name]) and not settings.same(inherited[name], new[name]):
            raise BiseError(
                f"The runs left {name!r} at its default, {settings.show(old[name])}, and the new model's "
                f"default is {settings.show(new[name])}. Say in the settings which you mean."
            )
    return settings.bind(model, (), dict.fromkeys(given.intersection(names)) | inherited | bound)


def _check_params(pooled: PooledDraws) -> None:
    """No change sets a `param`, so the runs must agree on them."""
    names = pooled.program.named("param")
    held = [{name: run.program.spec.params.get(name) for name in names} for run in pooled.runs]
    if differing := list(settings.differing(held)):
        raise BiseError(
            f"The runs hold the param site {differing[0]!r} at different values, so the target's is unknown. "
            "Pool only runs that agree on it, or make it an argument of the model."
        )


def _check_new_name(pooled: PooledDraws, model: Model, name: str, values: Settings) -> None:
    """Only `**kwargs` can take a setting that the runs lacked."""
    if settings.takes_any_name(model):
        return
    error = unknown_name("setting", name, dict(settings.leaves(values)))
    if name in pooled.program.named("latent"):
        raise UnknownName(f"{error} To give the site {name!r} a new prior, use priors={{{name!r}: ...}}.")
    raise error


def _settles(change: Change, name: str, row: list[Any]) -> bool:
    """Whether `change` sets all in which the runs' values of `name`, `row`, differ."""
    given = [*dict(settings.leaves(change.settings)), *getattr(change.model, "keywords", ())]
    if any(f"{name}.".startswith(f"{other}.") or other.startswith(f"{name}.") for other in given):
        return True
    for element in (other for other in given if elements.whole(other) == name):
        row = [elements.replaced(element, value, 0) for value in row]
    return all(settings.same(row[0], value) for value in row)


def _check_same_changes(pooled: PooledDraws, change: Change) -> None:
    """Runs that were made at changed models, priors or powers leave the target to say which it means."""
    if change.model is None and not pooled.of_one_model:
        raise BiseError("The runs are of different models, so the target must give model=.")
    for part in ("priors", "powers", "row_weights"):
        held = [getattr(run.program.spec, part) for run in pooled.runs]
        for name in {name for each in held for name in each} - getattr(change, part).keys():
            if not all(settings.same(held[0].get(name), each.get(name)) for each in held):
                raise BiseError(f"The runs differ in {part}[{name!r}], so the target must set it.")


def spec_of(pooled: PooledDraws, change: Change, *, fill: bool = False) -> Spec:
    """The target that `change` asks for. With `fill`, a dict inherits the keys that it leaves out."""
    _check_params(pooled)
    spec, model = pooled.program.spec, change.model or pooled.program.spec.model
    values = spec.settings if change.model is None else _for_model(pooled, model, set(change.settings))
    # A dict or an array has a shorter name than its parts, and goes first so that it does not undo them.
    for name, value in sorted(change.settings.items(), key=lambda item: len(item[0])):
        nested = settings.fields(values.get(name.partition(".")[0])) is not None
        if values.keys().isdisjoint([name, elements.whole(name)]) and not nested:
            _check_new_name(pooled, model, name, values)
        values = settings.assign(values, name, settings.fill(value, values.get(name)) if fill else value)
    for name, row in pooled.differing.items():
        needed = change.model is None or name.partition(".")[0] in values
        if needed and not _settles(change, name, row):
            shown = ", ".join(list(dict.fromkeys(map(settings.show, row)))[:8])
            raise BiseError(f"The runs differ in {name!r} ({shown}), so the target must set it.")
    _check_same_changes(pooled, change)
    priors, powers = {**spec.priors, **change.priors}, {**spec.powers, **change.powers}
    # The run keeps the weights, so they are copied.
    row_weights = {**spec.row_weights, **{site: each.copy() for site, each in change.row_weights.items()}}
    return Spec(model, values, spec.params, priors, powers, row_weights)


def _trace(source: Program, spec: Spec, traced: Mapping[str, Any] | None = None) -> Program:
    return program.trace(spec, source.latents, source.graph.x64, source=source, traced=traced)


def is_same_model(
    source: Program, spec: Spec, target: Program, traced: Mapping[str, Any] | None = None
) -> bool | None:
    """Whether `spec` computes what `target` does, or None if it cannot run."""
    try:
        return _trace(source, spec, traced).graph.ids == target.graph.ids
    except Exception:
        return None


def _check_whole_dicts(
    origin: PooledDraws, source: Program, change: Change, target: Program, traced: Mapping[str, Any] | None
) -> None:
    """Refuse a dict whose missing keys could mean the runs' values or the model's own, as with `.get`."""
    if not any(isinstance(value, dict) and value for value in change.settings.values()):
        return
    filled, given = spec_of(origin, change, fill=True), dict(settings.leaves(target.spec.settings))
    emptied = tuple(f"{name}." for name, value in given.items() if isinstance(value, dict))
    missing = [
        name
        for name, _ in settings.leaves(filled.settings)
        if name not in given and not name.startswith(emptied)
    ]
    if missing and is_same_model(source, filled, target, traced) is False:
        outer = missing[0].rpartition(".")[0]
        raise BiseError(
            f"the dict {outer!r} leaves out {missing[0]!r}, which could mean the runs' value or the model's "
            f"default. Give every key, or change single keys by their dotted names, as in '{outer}.key'"
        )


def program_of(
    origin: PooledDraws, source: Program, change: Change, traced: Mapping[str, Any] | None = None
) -> Program:
    """A change to the runs `origin`, traced for the draws of `source`. The model's errors pass through."""
    try:
        target = _trace(source, spec_of(origin, change), traced)
    except (LookupError, TypeError, AttributeError):
        # A dict may have left out keys that the model needs, or pandas data may have reached JAX.
        spec = spec_of(origin, change, fill=True)
        unlabelled = settings.unlabelled(spec.settings, frames=False)
        target = _trace(source, replace(spec, settings=unlabelled), traced)
    else:
        _check_whole_dicts(origin, source, change, target, traced)
    unshared = sorted(set(target.named("latent")) ^ set(source.named("latent")))
    if change.model is not None and unshared:
        raise NeedsFreshDraws(
            f"with transport=False, model= needs the same latent sites as the runs, "
            f"but only one of the two has {unshared[0]!r}"
        )
    coverage.check_masks(target, source)
    return target
