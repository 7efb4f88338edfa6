"""Draws in a table with one column for each number, as Stan's interfaces write them."""

import itertools
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import narwhals.stable.v1 as nw
import numpy as np
import pandas as pd

from bise_ppl._errors import BiseError
from bise_ppl._model.execute import Spec
from bise_ppl._model.program import Program
from bise_ppl._runs.adapters import intake, labelled, statistics
from bise_ppl._runs.adapters.recording import Recording

# The names that CmdStanPy, R's posterior package, ArviZ and others give to the chain and draw columns.
_CHAIN = ("chain__", ".chain", "chain", "Chain", "chain_id", "walker")
_DRAW = ("iter__", ".iteration", "draw__", ".draw", "draw", "iteration", "Iteration")
_SEPARATORS = (";", "\t", ",", "|", " ")
_INDICES = r"(?:\[\s*(\d+(?:\s*,\s*\d+)*)\s*\]|((?:\.\d+)+)\.?)"


def as_pandas(table: nw.DataFrame[Any]) -> pd.DataFrame:
    """A Polars or Arrow table as a pandas frame. Its own `to_pandas` would need PyArrow."""
    columns = {name: table[name].to_numpy() for name in table.columns}
    return pd.DataFrame({name: list(each) if each.ndim > 1 else each for name, each in columns.items()})


def _label(column: Hashable) -> str:
    """A column's name as text. ArviZ may name a column by a tuple of group, name and coordinates."""
    if not isinstance(column, tuple):
        return str(column).strip()
    if column[0] in ("posterior", "sample_stats") and len(column) > 1:
        return str(column[1])
    return str(column[0])


def _is_pair(label: Hashable) -> bool:
    """Whether a row's label is a plain `(chain, draw)` tuple, as ArviZ may write it."""
    return isinstance(label, tuple) and len(label) == 2


def _join_site(name: str, shape: tuple[int, ...], columns: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """A site's columns joined in one array, or None if it has none.

    The indices in the columns' names may start at 1, as Stan's do, or at 0, as ArviZ's do.
    """
    pattern, by_index = re.compile(re.escape(name) + _INDICES), {}
    for label, column in columns.items():
        match = pattern.fullmatch(label)
        if match:
            by_index[tuple(map(int, re.findall(r"\d+", match[1] or match[2])))] = column
    if name in columns or not by_index:
        return columns.get(name)
    first = min(1, *(min(index) for index in by_index))
    wanted = list(itertools.product(*(range(first, first + size) for size in shape)))
    mismatches = sorted(set(wanted) ^ by_index.keys(), key=lambda index: (not index, index))
    if mismatches:
        trouble = "does not belong" if mismatches[0] in by_index else "is missing"
        raise BiseError(
            f"The site {name!r} has shape {shape}, but the column {name}{list(mismatches[0])} {trouble}. "
            "Check the settings."
        )
    parts = [intake.as_array(f"{name}{list(index)}", by_index[index]) for index in wanted]
    shapes = {part.shape for part in parts}
    if len(shapes) > 1:
        raise BiseError(f"The elements of {name!r} have draws of different shapes: {sorted(shapes)}.")
    stacked = np.stack(parts, axis=-1)
    return stacked.reshape(*stacked.shape[:-1], *shape)


def gather(traced: Program, columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each latent site's columns joined in one array. Sites with no columns are left out.

    If no latent site has any, `columns` come back unchanged, so that the later error can list their names.
    """
    sites = {name: _join_site(name, traced.sites[name].shape, columns) for name in traced.named("latent")}
    return {name: value for name, value in sites.items() if value is not None} or dict(columns)


def _named_column(
    columns: Mapping[str, np.ndarray], labels: Sequence[str], traced: Program
) -> np.ndarray | None:
    return next((columns[label] for label in labels if label in columns and label not in traced.sites), None)


def _rows(frame: pd.DataFrame, chain: np.ndarray | None, draw: np.ndarray | None) -> np.ndarray:
    """The frame's row numbers as an array `(chain, draw)`. If `draw` is None, the index gives the order."""
    if draw is None:
        numbered = frame.index.is_unique and pd.api.types.is_integer_dtype(frame.index)
        draw = frame.index.to_numpy() if numbered else np.arange(len(frame))
    elif draw.dtype == object:
        # Draw numbers that were read as text are converted, since as text draw 10 would sort before draw 2.
        numbers = pd.to_numeric(draw, errors="coerce")
        draw = draw if np.isnan(numbers).any() else numbers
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


def _columns(frame: pd.DataFrame) -> dict[str, np.ndarray]:
    """The frame's columns and the named levels of its index."""
    columns = {str(name): frame.index.get_level_values(name).to_numpy() for name in frame.index.names if name}
    seen = set()
    for name, column in frame.items():
        label = _label(name)
        if not isinstance(name, tuple) and label in seen:
            raise BiseError(f"Two columns are called {label!r}. Drop one.")
        seen.add(label)
        columns[label] = column.to_numpy()
    return columns


def _check_separator(frame: pd.DataFrame, traced: Program) -> None:
    """Refuse a frame whose header was not split into names, or is not the file's header at all."""
    site = re.compile(f"({'|'.join(map(re.escape, traced.named('latent')))})" + r"([.\[]\d.*)?")
    for header in map(str, frame.columns):
        if header.startswith("#"):
            raise BiseError(
                f"The frame's header is a comment ({header[:40]!r}). Read the file with comment='#'. "
                f"{labelled.READ_CMDSTAN}"
            )
        if header == "Unnamed: 1":
            raise BiseError("The frame's header is not a row of names. Read the file with skiprows=.")
        for separator in _SEPARATORS:
            names = [name.strip('" ') for name in header.split(separator)]
            if len(names) > 1 and any(map(site.fullmatch, names)):
                raise BiseError(
                    f"The frame has a column called {header[:60]!r}, so its file was read with the wrong "
                    f"separator. Read it with sep={separator!r}, and decimal=',' if it has decimal commas."
                )


def _check_decimal_mark(name: str, values: np.ndarray) -> None:
    """Refuse a site whose numbers were left as text, and name the likeliest cause."""
    texts = pd.Series([cell for cell in values.ravel() if isinstance(cell, str)], dtype=object)
    if not len(texts):
        return
    unread = texts[pd.to_numeric(texts.str.replace(",", "."), errors="coerce").isna()]
    commas, points = (texts[texts.str.contains(mark, regex=False)] for mark in ",.")
    if len(unread):
        example, way_out = unread.iloc[0], "Mend that cell, or drop its row if that is no draw"
    elif len(commas):
        example, way_out = commas.iloc[0], "Its decimal mark is a comma, so read the file with decimal=','"
    else:
        example = (points if len(points) else texts).iloc[0]
        way_out = "Read the file with decimal='.', or convert the column with astype(float)"
    raise BiseError(f"The draws of {name!r} must be numbers, not text such as {example!r}. {way_out}.")


def _check_split_decimals(frame: pd.DataFrame, values: Sequence[np.ndarray]) -> None:
    """Refuse continuous `values` that were split at decimal commas.

    Such a file has more fields than names, and pandas turns the extra fields into an index.
    """
    surplus = not any(frame.index.names) and (frame.index.nlevels > 1 or not frame.index.is_unique)
    if surplus and values and all(each.dtype.kind == "i" for each in values):
        raise BiseError(
            "The frame has more fields than names, and holds only whole numbers, so its file seems to have "
            "decimal commas. Read it with decimal=',' and another sep, such as ';'."
        )


def record(spec: Spec, frame: pd.DataFrame) -> Recording:
    """The draws in `frame`, whatever the order of its rows and columns."""
    if frame.empty:
        raise BiseError("The frame is empty, so it holds no draws.")
    if frame.index.name is None and frame.index.nlevels == 1 and all(map(_is_pair, frame.index)):
        frame = frame.set_axis(pd.MultiIndex.from_tuples(frame.index, names=["chain", "draw"]))
    columns = _columns(frame)
    traced = intake.trace_sites(spec, columns)
    latent = traced.named("latent")
    sites = gather(traced, columns)
    if not sites.keys() & latent:
        _check_separator(frame, traced)
    for name in (name for name in latent if name in sites and sites[name].dtype == object):
        _check_decimal_mark(name, sites[name])
        # A column of objects may hold arrays, or numbers as Python objects, so it is converted through a
        # list.
        sites[name] = intake.as_array(name, sites[name].tolist())
    _check_split_decimals(
        frame, [sites[name] for name in latent if name in sites and not traced.sites[name].discrete]
    )
    rows = _rows(frame, _named_column(columns, _CHAIN, traced), _named_column(columns, _DRAW, traced))
    named = {name: value[rows] for name, value in columns.items() if statistics.is_statistic(name)}
    draws = {name: value[rows] for name, value in sites.items()}
    return Recording(spec, draws, "draws", diverging=statistics.read(named, traced))
