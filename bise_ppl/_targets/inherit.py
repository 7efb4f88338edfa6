"""A change applied to the runs' model: what it leaves out is inherited, and what it gets wrong is refused."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bise_ppl._errors import BiseError, NeedsFreshDraws, RequestError, unknown_name
from bise_ppl._model import coverage, elements, execute, inline, program, settings, written
from bise_ppl._model.execute import Spec
from bise_ppl._model.program import Program
from bise_ppl._model.settings import Model, Settings
from bise_ppl._runs.adapters import intake
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._targets.change import Change

# This type holds example values for the settings that are traced, and so become inputs of a graph.
Traced = Mapping[str, object] | None


def _for_model(pooled: PooledDraws, model: Model, given: set[str]) -> Settings:
    """The runs' settings that another model takes, beside its own defaults."""
    run = pooled.runs[0]
    old, new = settings.defaults_of(run.model), settings.defaults_of(model)
    names = [*settings.names_of(model), *settings.inline(run.settings)]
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
    values = settings.bind(model, (), dict.fromkeys(given.intersection(names)) | inherited | bound)
    if not settings.takes_any_name(model):
        return values
    # A model with `**kwargs` may only pass them on to a function that takes fewer names, as a decorator does.
    # So we call the model, and drop each inherited setting that it rejects.
    unexpected = execute.unexpected_setting(Spec(model, values))
    while unexpected in inherited.keys() & values.keys() - given:
        del values[unexpected]
        unexpected = execute.unexpected_setting(Spec(model, values))
    return values


def _check_params(pooled: PooledDraws) -> None:
    """Refuse runs that disagree on a `param` site, since a change has no way to choose its value."""
    names = pooled.program.named("param")
    held = [{name: run.program.spec.params.get(name) for name in names} for run in pooled.runs]
    differing = list(settings.differing(held))
    if differing:
        raise BiseError(
            f"The runs hold the param site {differing[0]!r} at different values, so the target's is unknown. "
            "Pool only runs that agree on it, or make it an argument of the model."
        )


def unknown_setting(source: Program, name: str, values: Settings) -> BiseError:
    """The error for a name that is not a setting. If it names a site, the error says how to change a site."""
    parameters = written.of(source)
    constants = [
        each for each in written.constants(source) if parameters[each].site in source.named("latent")
    ]
    error = unknown_name("setting", name, {*dict(settings.leaves(values)), *constants})
    site = elements.whole(name)
    if site not in source.terms and name not in ("prior", "likelihood"):
        return error
    ways = [f"raise its density to a power with powers={{{name!r}: ...}}"]
    if site in source.sites and source.sites[site].kind in ("latent", "deterministic"):
        ways.insert(0, f"give it a new prior with priors={{{name!r}: ...}}")
        ways[:0] = [f"set {each!r}" for each in constants if parameters[each].site == site][-1:]
    return RequestError(f"{error} {name!r} is a part of the model: {', or '.join(ways)}.")


def _with_inline(spec: Spec, source: Program, name: str, value: object) -> Settings:
    """The settings after changing a constant in a prior, such as "tau.scale", or one element of it.

    A `value` of None restores the model's own.
    """
    values, whole = spec.settings, elements.whole(name)
    if value is None:
        return {other: each for other, each in values.items() if other != name}
    if whole != name and whole not in values:
        parameters = written.of_spec(spec, source.graph.x64)
        if whole not in parameters:
            raise unknown_setting(source, name, values)
        constant, site = parameters[whole].value, source.sites.get(parameters[whole].site)
        if constant is None:
            raise inline.not_constant(whole, parameters[whole].site)
        # The model may write one number for a whole plate. It is broadcast to the site's shape, so that a
        # single element can be changed.
        shape: tuple[int, ...] = np.shape(constant) or (() if site is None else site.shape)
        values = values | {whole: np.broadcast_to(constant, shape)}
    return settings.assign(values, name, value)


def with_settings(spec: Spec, source: Program, given: Mapping[str, object], *, fill: bool = False) -> Spec:
    """`spec` with the settings `given` changed. `source` is the runs' program.

    With `fill`, a setting that is given as a dict keeps the old values of the keys that it leaves out. A name
    such as "tau.scale" may not be fully checked here. That happens later, when the model is traced.
    """
    # Settings are applied shortest name first. A whole dict or array then comes before its parts, and does
    # not overwrite them.
    for name, value in sorted(given.items(), key=lambda item: len(item[0])):
        values = spec.settings
        if settings.is_inline(values, name):
            spec = replace(spec, settings=_with_inline(spec, source, name, value))
            continue
        is_nested = settings.fields(values.get(name.partition(".")[0])) is not None
        is_known = is_nested or name in values or elements.whole(name) in values
        if not is_known and not settings.takes_any_name(spec.model):
            raise unknown_setting(source, name, values)
        value = settings.fill(value, values.get(name)) if fill else value
        spec = replace(spec, settings=settings.assign(values, name, value))
    return spec


def _settles(change: Change, name: str, row: list[object]) -> bool:
    """Whether `change` sets every part of the setting `name` in which the runs' values, `row`, differ."""
    given = [*dict(settings.leaves(change.settings)), *getattr(change.model, "keywords", ())]
    if any(f"{name}.".startswith(f"{other}.") or other.startswith(f"{name}.") for other in given):
        return True
    for element in (other for other in given if elements.whole(other) == name):
        row = [elements.replaced(element, value, 0) for value in row]
    return all(settings.same(row[0], value) for value in row)


def _check_settled(pooled: PooledDraws, change: Change, values: Settings) -> None:
    """Refuse a change that does not set something in which the runs differ."""
    for name, row in pooled.differing.items():
        if settings.is_inline(values, name):
            if name in change.settings or name.rpartition(".")[0] in change.priors:
                continue
            row = [written.look_up(run.program, name) for run in pooled.runs]
        elif change.model is not None and name.partition(".")[0] not in values:
            continue
        if not _settles(change, name, row):
            shown = ", ".join(list(dict.fromkeys(map(settings.show, row)))[:8])
            raise BiseError(f"The runs differ in {name!r} ({shown}), so the target must set it.")
    if change.model is None and not pooled.of_one_model:
        raise BiseError("The runs are of different models, so the target must give model=.")
    for part in ("priors", "powers", "row_weights"):
        held = [getattr(run.program.spec, part) for run in pooled.runs]
        for name in {name for each in held for name in each} - getattr(change, part).keys():
            if not all(settings.same(held[0].get(name), each.get(name)) for each in held):
                raise BiseError(f"The runs differ in {part}[{name!r}], so the target must set it.")


def _with_priors(spec: Spec, source: Program, given: Mapping[str, object]) -> Spec:
    """`spec` with new priors, where None is the model's own.

    A prior for a whole site also cancels earlier changes to that site's elements and parameters.
    """
    earlier = settings.inline(spec.settings) if given else {}
    ended = [
        name for name in earlier if name in written.of(source) and written.of(source)[name].site in given
    ]
    priors = {name: prior for name, prior in spec.priors.items() if elements.whole(name) not in given}
    for name in given.keys() - spec.priors.keys():
        if given[name] is None and elements.whole(name) not in source.sites:
            raise unknown_name("latent site", name, source.named("latent"))
    return replace(
        spec,
        settings={name: value for name, value in spec.settings.items() if name not in ended},
        priors={name: prior for name, prior in {**priors, **given}.items() if prior is not None},
    )


def _without_supplied_priors(spec: Spec, source: Program, change: Change) -> Spec:
    """`spec` with the old prior of a flat site switched off, where `change` gives that site a new prior.

    A model may declare a site flat, and give its prior in another statement, with `obs=` the site's value.
    That statement gets a power of 0. If the new prior is undone with None, the statement counts again.
    """
    powers = dict(spec.powers)
    for name, prior in change.priors.items():
        site = elements.whole(name)
        for term in (term for term, subjects in source.parts.subjects.items() if site in subjects):
            key = "observed", term
            is_whole_prior = key in source.graph.ids and source.graph.copied_input(key) == name
            if prior is None and is_whole_prior and powers.get(term) == 0:
                del powers[term]
            if prior is None or not source.sites[site].flat or term in {*powers, *change.powers}:
                continue
            if not is_whole_prior:
                raise RequestError(
                    f"The site {site!r} is flat, and {term!r} may hold its real prior. To replace that too, "
                    f"add powers={{{term!r}: 0}}. To keep it, add powers={{{term!r}: 1}}."
                )
            powers[term] = 0.0
    return replace(spec, powers=powers)


def spec_of(pooled: PooledDraws, change: Change, *, fill: bool = False) -> Spec:
    """The target that `change` asks for. With `fill`, a dict inherits the keys that it leaves out."""
    _check_params(pooled)
    source, spec = pooled.program, pooled.program.spec
    if change.model is not None:
        spec = replace(
            spec, model=change.model, settings=_for_model(pooled, change.model, set(change.settings))
        )
    spec = _with_priors(_without_supplied_priors(spec, source, change), source, change.priors)
    spec = with_settings(spec, source, change.settings, fill=fill)
    _check_settled(pooled, change, spec.settings)
    # A run made at this target keeps the weights, so they are copied in case the user later edits their
    # array.
    row_weights = {site: each.copy() for site, each in change.row_weights.items()}
    return replace(
        spec, powers={**spec.powers, **change.powers}, row_weights={**spec.row_weights, **row_weights}
    )


def trace_like(source: Program, spec: Spec, traced: Traced = None) -> Program:
    """`spec` traced for the draws of `source`."""
    return program.trace(spec, source.latents, source.graph.x64, source=source, traced=traced)


def computation(target: Program) -> dict[tuple[str, str], str]:
    """The ids of a program's outputs. Two programs with equal ids compute the same things."""
    return {key: name for key, name in target.graph.ids.items() if key[0] != inline.WRITTEN}


def _check_whole_dicts(
    origin: PooledDraws, source: Program, change: Change, target: Program, traced: Traced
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
    if not missing:
        return
    try:
        other = trace_like(source, filled, traced)
    except Exception:
        # The model fails when the missing keys take the runs' values, so the user cannot have meant those
        # values, and the dict is not ambiguous.
        return
    if computation(other) != computation(target):
        outer = missing[0].rpartition(".")[0]
        raise BiseError(
            f"the dict {outer!r} leaves out {missing[0]!r}, which could mean the runs' value or the model's "
            f"default. Give every key, or change single keys by their dotted names, as in '{outer}.key'"
        )


def emptied(source: Program, change: Change) -> list[str]:
    """The settings that `change` sets to None, and that held something in the runs."""
    before = dict(settings.leaves(settings.arguments(source.spec.settings)))
    return [
        name
        for name, value in settings.leaves(change.settings)
        if value is None and before.get(name) is not None
    ]


def _check_data_kept(source: Program, change: Change, target: Program) -> None:
    """Refuse settings that turn data into latent values. With `Predictive`, `y=None` asks for predictions."""
    names = emptied(source, change)
    if change.model is not None and not names:
        return
    lost = [site for site in source.observed if site in target.named("latent", "enumerated")]
    if names and not target.parts.likelihood:
        lost = lost or source.parts.likelihood
    if lost:
        given = ", ".join(f"{name!r}: None" for name in names) or "..."
        raise RequestError(
            f"At these settings the site {lost[0]!r} is no longer observed, so the result would ignore "
            f"its data. For predictions from the posterior, use predict={{{given}}}. "
            f"To leave those data out, use powers={{{lost[0]!r}: 0}}."
        )


def program_of(origin: PooledDraws, source: Program, change: Change, traced: Traced = None) -> Program:
    """The model of the runs `origin` with `change` applied, traced for the draws of `source`.

    Errors that the model raises are not caught.
    """
    try:
        target = trace_like(source, spec_of(origin, change), traced)
    except NeedsFreshDraws:
        # Fresh draws must not serve a target that has lost its data, either.
        if emptied(origin.program, change):
            draft = intake.trace_sites(spec_of(origin, change, fill=True), origin.draws)
            _check_data_kept(origin.program, change, draft)
        raise
    except settings.WRONG_FORM:
        # A dict may have left out keys that the model needs. Those are now taken from the runs.
        spec = spec_of(origin, change, fill=True)
        plain = settings.plain_form(spec.settings, source.graph.x64)
        target = trace_like(source, replace(spec, settings=plain), traced)
    else:
        _check_whole_dicts(origin, source, change, target, traced)
    _check_data_kept(origin.program, change, target)
    unshared = sorted(set(target.named("latent")) ^ set(source.named("latent")))
    if change.model is not None and unshared:
        raise NeedsFreshDraws(
            f"with transport=False, model= needs the same latent sites as the runs, "
            f"but only one of the two has {unshared[0]!r}"
        )
    coverage.check_masks(target, source)
    return target
