"""Draws in a table with one column for each number, as Stan's interfaces write them."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bise_ppl._errors import BiseError
from bise_ppl._model.execute import Spec
from bise_ppl._model.program import Program
from bise_ppl._runs.adapters import intake
from bise_ppl._runs.adapters.recording import Recording

# As CmdStanPy, R's posterior, ArviZ and others name them.
_CHAIN = ("chain__", ".chain", "chain")
_DRAW = ("iter__", ".iteration", "draw__", ".draw", "draw", "iteration")
_DIVERGING = ("divergent__", "diverging")
_INDICES = r"(?:\[\s*(\d+(?:\s*,\s*\d+)*)\s*\]|((?:\.\d+)+)\.?)"


def _label(column: Any) -> str:
    """ArviZ names a column with a tuple of its group, its name and its coordinates."""
    if not isinstance(column, tuple):
        return str(column)
    if column[0] in ("posterior", "sample_stats") and len(column) > 1:
        return str(column[1])
    return str(column[0])


def _is_pair(label: Any) -> bool:
    """ArviZ may label a row with a plain tuple of its chain and draw."""
    return isinstance(label, tuple) and len(label) == 2


def _join_site(name: str, shape: tuple[int, ...], columns: Mapping[str, Any]) -> np.ndarray | None:
    """A site's columns as one array. They count from 1, as Stan's do, or from 0, as ArviZ's do."""
    pattern, by_index = re.compile(re.escape(name) + _INDICES), {}
    for label, column in columns.items():
        if match := pattern.fullmatch(label):
            by_index[tuple(map(int, re.findall(r"\d+", match[1] or match[2])))] = column
    if name in columns or not by_index:
        return columns.get(name)
    first = min(1, *(min(index) for index in by_index))
    wanted = list(itertools.product(*(range(first, first + size) for size in shape)))
    if mismatches := sorted(set(wanted) ^ by_index.keys(), key=lambda index: (not index, index)):
        trouble = "does not belong" if mismatches[0] in by_index else "is missing"
        raise BiseError(
            f"The site {name!r} has shape {shape}, but the column {name}{list(mismatches[0])} {trouble}. "
            "Check the settings."
        )
    stacked = np.stack([by_index[index] for index in wanted], axis=-1)
    return stacked.reshape(*stacked.shape[:-1], *shape)


def gather(traced: Program, columns: Mapping[str, Any]) -> dict[str, Any]:
    """`columns` with those of each latent site joined. A site that has none is reported later."""
    sites = {name: _join_site(name, traced.sites[name].shape, columns) for name in traced.named("latent")}
    return {name: value for name, value in sites.items() if value is not None} or dict(columns)


def _named_column(
    columns: Mapping[str, np.ndarray], labels: Sequence[str], traced: Program
) -> np.ndarray | None:
    return next((columns[label] for label in labels if label in columns and label not in traced.sites), None)


def _rows(frame: pd.DataFrame, chain: np.ndarray | None, draw: np.ndarray | None) -> np.ndarray:
    """Row numbers `(chain, draw)`. With no column for the order of the draws, the frame's index gives it."""
    if draw is None:
        numbered = frame.index.is_unique and pd.api.types.is_integer_dtype(frame.index)
        draw = frame.index.to_numpy() if numbered else np.arange(len(frame))
    places = pd.DataFrame({"chain": 0 if chain is None else chain, "draw": draw})
    if places.isna().any(axis=None) or places.duplicated().any():
        raise BiseError(
            "Each row must have its own chain and draw. Give the frame a 'chain' and a 'draw' column."
        )
    lengths = places["chain"].value_counts()
    if lengths.nunique() != 1:
        raise BiseError(
            f"The chains have {sorted(set(lengths)) or 'no'} draws. Cut them to one length, of 4 or more."
        )
    return places.sort_values(["chain", "draw"]).index.to_numpy().reshape(len(lengths), -1)


def record(spec: Spec, frame: pd.DataFrame, check: bool) -> Recording:
    """The draws in `frame`, whatever the order of its rows and columns."""
    if frame.index.name is None and frame.index.nlevels == 1 and all(map(_is_pair, frame.index)):
        frame = frame.set_axis(pd.MultiIndex.from_tuples(frame.index, names=["chain", "draw"]))
    columns = {str(name): frame.index.get_level_values(name).to_numpy() for name in frame.index.names if name}
    seen = set()
    for name, column in frame.items():
        label = _label(name)
        if not isinstance(name, tuple) and label in seen:
            raise BiseError(f"Two columns are called {label!r}. Drop one.")
        seen.add(label)
        columns[label] = column.to_numpy()
    if ".log_weight" in columns:
        raise BiseError(
            "These draws are weighted ('.log_weight'), so they are not a posterior's. Resample them."
        )
    traced = intake.trace_sites(spec, columns)
    rows = _rows(frame, _named_column(columns, _CHAIN, traced), _named_column(columns, _DRAW, traced))
    diverging = _named_column(columns, _DIVERGING, traced)
    return Recording(
        spec,
        {name: value[rows] for name, value in gather(traced, columns).items()},
        "draws",
        diverging=None if diverging is None else diverging[rows].astype(bool),
        check=check,
    )
