"""What a sampler records beside its draws: divergences, weights, and the marks of warm-up."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from bise_ppl._errors import BiseError
from bise_ppl._model.program import Program

# These patterns match a column's name once it is in lower case and has lost its dots, spaces and underscores.
# PyMC's "divergences" is left out, since it is a running count and not a flag.
_DIVERGING = re.compile("(is|has)?diverg(ing|ent|ence|ed)|numericalerror")
_WEIGHT = re.compile(
    "(log|ln|l|importance|imp|is|psis|sample|posterior|post|particle|raw|norm|(un)?normali[sz]ed)*"
    "(weights?|wgts?|wts?|w)(log)?|multiplicity|logdpmean"
)
_WARM_UP = re.compile("(is|in)?(warmup|tune|tuning|burnin)")
_STEP_SIZE = re.compile("stepsize")
_FLAGS = {"true": 1, "t": 1, "yes": 1, "false": 0, "f": 0, "no": 0}


def _plain(name: object) -> str:
    return re.sub(r"[\s._-]", "", str(name).lower())


def is_weight(name: object) -> bool:
    """Whether samplers give this name to the weights of their draws."""
    return bool(_WEIGHT.fullmatch(_plain(name)))


def is_divergence(name: object) -> bool:
    """Whether samplers give this name to their divergences."""
    return bool(_DIVERGING.fullmatch(_plain(name)))


def is_statistic(name: object) -> bool:
    """Whether `read` looks at a column of this name."""
    return any(kind.fullmatch(_plain(name)) for kind in (_DIVERGING, _WEIGHT, _WARM_UP, _STEP_SIZE))


def _numbers(values: np.ndarray) -> np.ndarray:
    """Values as floats, with NaN for what is missing or is no number."""
    return pd.to_numeric(pd.Series(values.ravel()), errors="coerce").to_numpy(float).reshape(values.shape)


def _flags(name: str, values: np.ndarray) -> np.ndarray | None:
    """A column of true and false, however they are spelled, as booleans. None if every cell is blank."""
    cells = pd.Series(values.ravel(), dtype=object)
    words = cells.astype(str).str.strip().str.lower()
    if (cells.isna() | words.isin(["", "na", "nan"])).all():
        return None
    flags = words.map(_FLAGS).fillna(pd.to_numeric(words, errors="coerce"))
    unclear = cells[~(flags >= 0)]
    if len(unclear):
        raise BiseError(
            f"{name!r} must be true or false for each draw, but {len(unclear):,} of its values are not, "
            f"such as {unclear.iloc[0]!r}. Fill those in, or drop it."
        )
    return (flags > 0).to_numpy().reshape(values.shape)


def _check_unweighted(name: str, values: np.ndarray) -> None:
    # Equal weights do no harm, so they are accepted. A ".log_weight" column is always refused, since R's
    # posterior package writes it only for weighted draws.
    if name == ".log_weight" or len(np.unique(_numbers(values))) > 1:
        raise BiseError(
            f"These draws are weighted ({name!r}), so they are not a posterior's. Resample them with "
            "replacement by those weights, and drop the weights: the error bars will allow for the repeats. "
            f"If {name!r} is something else, drop it."
        )


def _check_warmed_up(name: str, warming: np.ndarray | None) -> None:
    # A column that is true at every draw does not single out any draws as warm-up. It may hold the length of
    # a warm-up that was dropped, so it is accepted.
    if warming is not None and warming.any() and not warming.all():
        count = np.flatnonzero(warming.any(axis=0))[-1] + 1
        raise BiseError(
            f"The draws include warm-up, as {name!r} shows. Drop the first {count:,} draws of each chain."
        )


def _adapting(step_size: np.ndarray) -> np.ndarray:
    """Which draws were made before their chain's step size had settled.

    A jittered step size never settles, so it is not taken as a sign of warm-up.
    """
    unsettled = (step_size != step_size[:, -1:]) & np.isfinite(step_size)
    settles = ~unsettled[:, -4:].any(axis=1, keepdims=True)
    # Adaptation changes the step size at every draw, whereas chains that were laid end to end change it only
    # once each. So more than one change in the first four draws is taken for adaptation.
    adapts = (np.diff(step_size[:, :4]) != 0).sum(axis=1, keepdims=True) > 1
    return unsettled & settles & adapts


def read(columns: Mapping[str, np.ndarray], traced: Program) -> np.ndarray | None:
    """Which draws diverged, or None if `columns`, each `(chain, draw)`, do not say.

    Weighted draws and warm-up are refused. A column that is a site of the model is no statistic.
    """
    diverging = []
    for name, column in columns.items():
        if name in traced.sites:
            continue
        values, plain = np.asarray(column), _plain(name)
        if is_weight(name):
            _check_unweighted(name, values)
        elif _WARM_UP.fullmatch(plain):
            _check_warmed_up(name, _flags(name, values))
        elif _STEP_SIZE.fullmatch(plain):
            _check_warmed_up(name, _adapting(_numbers(values)))
        elif is_divergence(name):
            flags = _flags(name, values)
            diverging += [] if flags is None else [flags]
    return np.any(diverging, axis=0) if diverging else None
