"""Checking a recording against its model: which draws are latent, and whether they can be used."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Real

import jax
import numpy as np
from numpy.typing import ArrayLike

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._model import coverage, program, settings
from bise_ppl._model.execute import Spec
from bise_ppl._model.program import ABSENT, Program
from bise_ppl._model.settings import Model
from bise_ppl._runs.adapters.recording import Recording

# Split R-hat needs two draws in each half of a chain.
SHORTEST_CHAIN = 4
# A run that needs more than `LARGEST_RUN` bytes is refused. The limit is a judgement: it is a usual
# workstation's memory. The size includes some 25 floats that a request holds for each draw, on top of the
# draw's own values.
LARGEST_RUN, BYTES_BESIDE_A_DRAW = 16e9, 200
# The relative error of a number in a CmdStan file, which keeps six digits, with room to spare.
_FILE_ROUNDING = 1e-5


def check_mapping(name: str, value: object) -> None:
    """Refuse an option that is neither a mapping nor None."""
    if not isinstance(value, Mapping | None):
        raise BiseError(f"The {name} must map names to values, not be a {type(value).__name__}.")


def check_size(count: int, numbers: int) -> None:
    """Refuse `count` draws, each of which holds `numbers` values, if they would take too much memory."""
    size = count * (8 * numbers + BYTES_BESIDE_A_DRAW)
    if size > LARGEST_RUN:
        raise BiseError(
            f"{count:,} draws of {numbers:,} latent values need {size // 10**9:,} GB, and a run may take "
            f"{LARGEST_RUN / 1e9:.0f} GB. Use fewer draws: a few thousand are usually enough."
        )


def with_options(recording: Recording, check: bool, max_divergences: float) -> Recording:
    """`recording` with the user's `check` and `max_divergences`, once both are validated."""
    if not isinstance(check, int | np.bool_):
        raise BiseError(f"check must be True or False, not {settings.show(check)}.")
    share = np.asarray(max_divergences).item() if np.ndim(max_divergences) == 0 else max_divergences
    if isinstance(share, bool) or not isinstance(share, Real) or not 0 <= float(share) <= 1:
        raise BiseError(
            f"max_divergences is a share of the draws, from 0 to 1, such as 0.02, not {settings.show(share)}."
        )
    return replace(recording, check=bool(check), max_divergences=float(share))


def spec_of(
    model: Model, given: Mapping[str, object] | None, params: Mapping[str, object] | None = None
) -> Spec:
    """A model with a copy of the settings and params that the user states."""
    check_mapping("settings", given)
    check_mapping("params", params)
    return Spec(model, settings.bind(model, (), given or {}), settings.snapshot(dict(params or {})))


def _attempts(spec: Spec, draws: Mapping[str, ArrayLike]) -> Iterator[tuple[Spec, bool]]:
    """The `(spec, x64)` pairs with which to try running the model, in order of preference.

    The first has the draws' own precision, and the data as the user gave them. Later ones turn labelled data
    into plain arrays, or lower the precision.
    """
    ambient = bool(jax.config.read("jax_enable_x64"))
    double = any(getattr(value, "dtype", np.float64) == np.float64 for value in draws.values())
    for x64 in dict.fromkeys([ambient or double, ambient, False]):
        yield spec, x64
        for frames in (False, True):
            yield replace(spec, settings=settings.unlabelled(spec.settings, frames=frames)), x64


def trace_sites(spec: Spec, draws: Mapping[str, ArrayLike]) -> Program:
    """The model traced with no draws, which shows its sites."""
    errors: list[Exception] = []
    for attempt, x64 in _attempts(spec, draws):
        try:
            return program.trace(attempt, {}, x64)
        except Exception as error:
            errors.append(error)
    raise BiseError(f"The model cannot run at these settings: {program.explain(errors[-1])}.") from errors[-1]


def _with_params(traced: Program, sampler_params: Callable[[], Mapping[str, object]]) -> Spec:
    spec = traced.spec
    random = program.random_params(spec, traced.graph.x64) if traced.named("param") else []
    held = sampler_params() if random else {}
    unknown = [name for name in random if name not in held]
    if unknown:
        raise BiseError(
            f"The param site {unknown[0]!r} starts at a random value, and the draws were not all made at one "
            "that is known. Give it with params=, or fix it with numpyro.handlers.substitute and refit."
        )
    return replace(spec, params={**spec.params, **{name: held[name] for name in random}})


def missing_data(traced: Program) -> str:
    """A hint for the error about a site with no draws, or "" if no setting is None.

    A site that was observed in the fit looks latent if its data are left out, as with `y=None`.
    """
    empty = [name for name, value in traced.spec.settings.items() if value is None]
    hint = f" If it was observed, give its data in settings, where these are None: {', '.join(empty)}."
    return hint if empty else ""


def as_array(name: str, value: ArrayLike) -> np.ndarray:
    """The draws of `name` as an array, in which masked values are NaN."""
    if np.ma.is_masked(value):
        return np.ma.asarray(value, float).filled(np.nan)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise BiseError(
            f"The draws of {name!r} are ragged. Chains must be equally long, and draws of one shape."
        ) from error


def latent_draws(traced: Program, draws: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    """The draws of each latent site, checked for their shape and type but not copied."""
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
        value = as_array(name, draws[name])
        first = next(iter(latent.values()), value).shape[:2]
        if value.ndim < 2 or value.shape != (*first, *site.shape):
            wanted = ", ".join(map(str, (*(first if latent else ("chain", "draw")), *site.shape)))
            raise BiseError(
                f"The draws of {name!r} have shape {value.shape}, but the model needs ({wanted}). "
                "Draws are grouped by chain, as by get_samples(group_by_chain=True)."
            )
        if value.dtype.kind not in "fiub":
            raise BiseError(f"The draws of {name!r} must be numbers, not {value.dtype}.")
        latent[name] = value
    if not latent:
        raise BiseError("There are no draws of any latent site of the model.")
    chains, length = next(iter(latent.values())).shape[:2]
    if length < SHORTEST_CHAIN or not chains:
        raise BiseError(
            f"The draws have {chains} chains of {length}, too few to use. Their axes are (chain, draw, ...)."
        )
    check_size(chains * length, sum(math.prod(value.shape[2:]) for value in latent.values()))
    return latent


def _check_axes(draws: Mapping[str, np.ndarray]) -> None:
    """Refuse draws whose axes are `(draw, chain)` in place of `(chain, draw)`.

    Their autocorrelation would go unseen, and every error bar would be too small.
    """
    for name, value in draws.items():
        chains, length = value.shape[:2]
        if chains > length and value.size:
            centred = value - value.mean(axis=0, dtype=float)
            with np.errstate(all="ignore"):
                sizes = np.sqrt(
                    np.sum(centred[1:] ** 2, axis=(0, 1)) * np.sum(centred[:-1] ** 2, axis=(0, 1))
                )
                correlation = np.nan_to_num(np.sum(centred[1:] * centred[:-1], axis=(0, 1)) / sizes).mean()
            # If the first axis really indexes chains, neighbouring rows are independent, and their
            # correlation is only noise of about 1 / √chains.
            if correlation > 5 / np.sqrt(chains):
                raise BiseError(
                    f"The draws of {name!r} look like {length} chains of {chains}, since each row "
                    "follows the last. Swap their first two axes, to (chain, draw, ...)."
                )


def _inside_bounds(traced: Program, name: str, draws: Mapping[str, np.ndarray]) -> np.ndarray:
    """A site's draws, with those that rounding left just outside a bound reflected back inside it.

    For example, a float32 draw that equals a bound of 0.1 lies slightly beyond the float64 value of that
    bound.
    """
    values, site = draws[name], traced.sites[name]
    keys = [("lower", name), ("upper", name)]
    if not all(traced.graph.reads(key) <= draws.keys() for key in keys):
        return values
    flat = {other: each.reshape(math.prod(each.shape[:2]), *each.shape[2:]) for other, each in draws.items()}
    # The draws go on the last axis, so that a bound broadcasts against the site's shape. The site's own
    # first axis then leads, as `site.reorder` needs in order to flip the steps of a reverse scan.
    moved = np.asarray(site.reorder(np.moveaxis(flat[name], 0, -1)))
    bounds = {
        side: np.moveaxis(each, 0, -1) for (side, _), each in evaluate(traced.graph, keys, flat).items()
    }
    with np.errstate(invalid="ignore", over="ignore"):
        for side, bound in bounds.items():
            excess = bound - moved if side == "lower" else moved - bound
            if (excess > 0).any():
                size = sum(np.nan_to_num(np.abs(each), posinf=0) for each in bounds.values())
                in_float32 = np.where(moved == moved.astype(np.float32), np.finfo(np.float32).eps * size, 0)
                # A file's rounding error is relative, so for values with a large offset, such as dates, it
                # could excuse a large gap. The allowance is therefore capped at 1% of the draws' sd.
                in_a_file = np.minimum(_FILE_ROUNDING * size, 0.01 * moved.std(axis=-1, keepdims=True))
                rounded = (excess > 0) & (excess <= np.maximum(in_float32, in_a_file))
                moved = np.where(rounded, 2 * bound - moved, moved)
    restored: np.ndarray = np.moveaxis(np.asarray(site.reorder(moved)), -1, 0)
    return restored.reshape(values.shape).astype(values.dtype, copy=False)


def _copied_draws(traced: Program, given: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    """A copy of the latent draws. Values must be finite, and whole numbers at a discrete site."""
    draws = {
        name: np.array(value, None if value.dtype.kind == "f" or traced.sites[name].discrete else float)
        for name, value in latent_draws(traced, given).items()
    }
    for name, used in coverage.used_values(traced).items():
        # `obs_mask` adds placeholder values for the observed rows, and these drift without bound. They are
        # set to a constant so that they cannot spoil R-hat.
        if name in draws:
            bare = program.trace(traced.spec, {}, traced.graph.x64) if traced.latents else traced
            fixed = evaluate(bare.graph, [("value", name)], {ABSENT: np.zeros(1, bool)})["value", name]
            draws[name] = np.where(used, draws[name], fixed).astype(draws[name].dtype)
    for name, value in draws.items():
        count = np.sum(~np.isfinite(value))
        if count:
            raise BiseError(
                f"The draws of {name!r} hold {count} NaN or infinite values. Drop those draws, or refit."
            )
        if traced.sites[name].discrete and (value != np.round(value)).any():
            raise BiseError(f"The site {name!r} is discrete, but its draws are not whole numbers.")
    return draws


def _trace_for(traced: Program, recording: Recording, names: Iterable[str]) -> Program:
    """The model traced again, as a function of the draws of the sites `names`."""
    latents = {
        name: jax.ShapeDtypeStruct(traced.sites[name].shape, traced.sites[name].dtype) for name in names
    }
    try:
        return program.trace(_with_params(traced, recording.sampler_params), latents, traced.graph.x64)
    except BiseError as error:
        raise BiseError(f"{str(error)[0].upper()}{str(error)[1:].rstrip('.')}.") from error


def admit(recording: Recording, ready: Program | None) -> tuple[Program, dict[str, np.ndarray]]:
    """The model traced for the recording's draws, and a copy of the latent draws.

    If a traced model is given as `ready`, it is used as it is.
    """
    traced = ready or trace_sites(recording.spec, recording.draws)
    draws = _copied_draws(traced, recording.draws)
    if not recording.coupled and not recording.islands:
        _check_axes(draws)
    traced = ready or _trace_for(traced, recording, draws)
    for name in draws:
        if recording.imported and not traced.sites[name].discrete:
            draws[name] = _inside_bounds(traced, name, draws)
        draws[name].flags.writeable = False
    return traced, draws
