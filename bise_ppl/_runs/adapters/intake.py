"""Checking a recording against its model: which draws are latent, and whether they can be used."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._model import coverage, program, settings
from bise_ppl._model.execute import Spec
from bise_ppl._model.program import ABSENT, Program
from bise_ppl._model.settings import Model
from bise_ppl._runs.adapters.recording import Recording

SHORTEST_CHAIN = 4


def spec_of(model: Model, given: Any, params: Any = None) -> Spec:
    """A model with a copy of the settings and params that the user states."""
    for name, value in (("settings", given), ("params", params)):
        if not isinstance(value, Mapping | None):
            raise BiseError(f"The {name} must map names to values, not be a {type(value).__name__}.")
    return Spec(model, settings.bind(model, (), given or {}), settings.snapshot(dict(params or {})))


def _attempts(spec: Spec, draws: Mapping[str, Any]) -> Iterator[tuple[Spec, bool]]:
    """Ways to run the model, best first: in the draws' precision, and with data as the user gave them."""
    ambient = bool(jax.config.read("jax_enable_x64"))
    double = any(getattr(value, "dtype", np.float64) == np.float64 for value in draws.values())
    for x64 in dict.fromkeys([ambient or double, ambient, False]):
        yield spec, x64
        for frames in (False, True):
            yield replace(spec, settings=settings.unlabelled(spec.settings, frames=frames)), x64


def trace_sites(spec: Spec, draws: Mapping[str, Any]) -> Program:
    """The model traced with no draws, which shows its sites."""
    errors: list[Exception] = []
    for attempt, x64 in _attempts(spec, draws):
        try:
            return program.trace(attempt, {}, x64)
        except Exception as error:
            errors.append(error)
    raise BiseError(f"The model cannot run at these settings: {program.explain(errors[-1])}.") from errors[-1]


def _with_params(traced: Program, sampler_params: Callable[[], Mapping[str, Any]]) -> Spec:
    spec = traced.spec
    random = program.random_params(spec, traced.graph.x64) if traced.named("param") else []
    held = sampler_params() if random else {}
    if unknown := [name for name in random if name not in held]:
        raise BiseError(
            f"The param site {unknown[0]!r} starts at a random value, and the draws were not all made at one "
            "that is known. Give it with params=, or fix it with numpyro.handlers.substitute and refit."
        )
    return replace(spec, params={**spec.params, **{name: held[name] for name in random}})


def missing_data(traced: Program) -> str:
    """A hint for a site with no draws: with `y=None`, what was observed in the fit looks latent."""
    empty = [name for name, value in traced.spec.settings.items() if value is None]
    hint = f" If it was observed, give its data in settings, where these are None: {', '.join(empty)}."
    return hint if empty else ""


def _latent_draws(traced: Program, draws: Mapping[str, Any]) -> dict[str, np.ndarray]:
    latent: dict[str, np.ndarray] = {}
    for name in traced.named("latent"):
        site = traced.sites[name]
        if name not in draws:
            if site.enumerable:
                continue
            raise BiseError(
                f"There are no draws of the latent site {name!r}, only of "
                f"{', '.join(map(repr, draws)) or 'nothing'}. "
                "Every latent site is needed, also one that `reparam` adds or that extra_fields leaves out."
                + missing_data(traced)
            )
        value = np.asarray(draws[name])
        first = next(iter(latent.values()), value).shape[:2]
        if value.ndim < 2 or value.shape != (*first, *site.shape):
            wanted = ", ".join(map(str, (*(first if latent else ("chain", "draw")), *site.shape)))
            raise BiseError(
                f"The draws of {name!r} have shape {value.shape}, but the model needs ({wanted}). "
                "Draws are grouped by chain, as by get_samples(group_by_chain=True)."
            )
        if value.dtype.kind not in "fiub":
            raise BiseError(f"The draws of {name!r} must be numbers, not {value.dtype}.")
        latent[name] = np.array(value, dtype=float if value.dtype.kind != "f" and not site.discrete else None)
    if not latent:
        raise BiseError("There are no draws of any latent site of the model.")
    chains, length = next(iter(latent.values())).shape[:2]
    if length < SHORTEST_CHAIN or not chains:
        raise BiseError(
            f"The draws have {chains} chains of {length}, too few to use. Their axes are (chain, draw, ...)."
        )
    return latent


def _check_axes(draws: Mapping[str, np.ndarray]) -> None:
    """Refuse `(draw, chain)`. Its autocorrelation would go unseen, and every error bar would be too small."""
    for name, value in draws.items():
        chains, length = value.shape[:2]
        if chains > length and value.size:
            centred = value - value.mean(axis=0, dtype=float)
            with np.errstate(all="ignore"):
                sizes = np.sqrt(
                    np.sum(centred[1:] ** 2, axis=(0, 1)) * np.sum(centred[:-1] ** 2, axis=(0, 1))
                )
                correlation = np.nan_to_num(np.sum(centred[1:] * centred[:-1], axis=(0, 1)) / sizes).mean()
            if correlation > 5 / np.sqrt(chains):
                raise BiseError(
                    f"The draws of {name!r} look like {length} chains of {chains}, since each row "
                    "follows the last. Swap their first two axes, to (chain, draw, ...)."
                )


def admit(recording: Recording) -> tuple[Program, dict[str, np.ndarray]]:
    """The recording's model traced for its draws, and a copy of the latent draws."""
    if not isinstance(recording.draws, Mapping):
        raise BiseError(
            f"The draws must map each site to an array, not be a {type(recording.draws).__name__}."
        )
    traced = trace_sites(recording.spec, recording.draws)
    draws = _latent_draws(traced, recording.draws)
    for name, used in coverage.used_values(traced).items():
        # The values that obs_mask adds for observed rows drift without bound. Fixed, they cannot spoil R-hat.
        if name in draws:
            fixed = evaluate(traced.graph, [("value", name)], {ABSENT: np.zeros(1, bool)})["value", name]
            draws[name] = np.where(used, draws[name], fixed).astype(draws[name].dtype)
    for name, value in draws.items():
        if count := np.sum(~np.isfinite(value)):
            raise BiseError(
                f"The draws of {name!r} hold {count} NaN or infinite values. Drop those draws, or refit."
            )
        if traced.sites[name].discrete and (value != np.round(value)).any():
            raise BiseError(f"The site {name!r} is discrete, but its draws are not whole numbers.")
        value.flags.writeable = False
    if not recording.coupled:
        _check_axes(draws)
    latents = {
        name: jax.ShapeDtypeStruct(traced.sites[name].shape, traced.sites[name].dtype) for name in draws
    }
    try:
        return program.trace(_with_params(traced, recording.sampler_params), latents, traced.graph.x64), draws
    except BiseError as error:
        raise BiseError(f"{str(error)[0].upper()}{str(error)[1:].rstrip('.')}.") from error
