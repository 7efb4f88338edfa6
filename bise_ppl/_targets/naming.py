"""Rewrites names that use labels, such as "theta[Ohio]", with the positions that index the model's arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bise_ppl._errors import BiseError
from bise_ppl._model import alignment, settings, written
from bise_ppl._model.program import Program
from bise_ppl._model.settings import Settings
from bise_ppl._result.elements import Dim, position_of
from bise_ppl._result.labels import Labels
from bise_ppl._runs.adapters import intake
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._targets import inherit
from bise_ppl._targets.change import Change
from bise_ppl._types import Shape

T = TypeVar("T")


def _is_element(name: str) -> bool:
    return name.endswith("]") and "[" in name


def _whole_only(named: Mapping[str, T]) -> dict[str, T]:
    return {name: value for name, value in named.items() if not _is_element(name)}


def site_dims(program: Program, site: str, labels: Labels) -> list[Dim]:
    """A site's dims, with the labels that a result would give them."""
    shape = program.sites[site].shape
    names = replace(labels, plates={site: program.sites[site].plates}).site_dims(site, len(shape))
    return [Dim(name, labels.along(name, size)) for name, size in zip(names, shape, strict=True)]


def label_texts(labels: ArrayLike) -> list[str]:
    """Labels as they read in a name. Dates without a time of day are written without one."""
    index = labels if isinstance(labels, pd.Index) else pd.Index(list(np.asarray(labels)))
    return list(map(_label_text, index.astype(str) if isinstance(index, pd.DatetimeIndex) else index))


def _label_text(label: object) -> str:
    if isinstance(label, tuple):
        return ", ".join(map(_label_text, label))
    return label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)


def row_dims(site: str, shape: Shape, labels: Labels, data: Settings) -> list[Dim]:
    """The dims of a site's rows, labelled by `coords`, by the index of the `data`, or by position."""
    dims = []
    for name, size in zip(labels.site_dims(site, len(shape)), shape, strict=True):
        own, indexes = labels.coords.get(name, ()), alignment.data_indexes(data, size)
        if name not in labels.coords and len(indexes) == 1 and shape.count(size) == 1 and size > 1:
            name, own = str(indexes[0].name or "index"), indexes[0]
        texts = label_texts(own)
        dims.append(Dim(name, np.array(texts) if len(set(texts)) == size else np.arange(size)))
    return dims


def _element_dims(program: Program, site: str, labels: Labels) -> list[Dim]:
    """The dims by which the user names a site's elements. An element of data has the name of its row."""
    if program.sites[site].kind != "observed":
        return site_dims(program, site, labels)
    data = {} if alignment.reorders_data(program) else program.spec.settings
    plates = {site: program.sites[site].plates}
    return row_dims(site, program.sites[site].shape, replace(labels, plates=plates), data)


def dims_of_setting(program: Program, name: str, labels: Labels) -> list[Dim]:
    """The labelled dims of a setting, or [] if none are known.

    A Series has its index. A site's data, or a constant in its prior, has the dims of the site.
    """
    values = program.spec.settings
    value = dict(settings.leaves(values)).get(name)
    if settings.is_inline(values, name):
        parameter = written.of(program).get(name)
        if parameter is None or parameter.value is None or parameter.site not in program.sites:
            return []
        dims = site_dims(program, parameter.site, labels)
        # A parameter broadcasts against the site's last axes, so it takes their labels. A scalar parameter
        # applies to every element, so it takes the labels of all the axes.
        dims = dims[len(dims) - parameter.value.ndim :] if parameter.value.ndim else dims
        return dims if parameter.value.shape in ((), tuple(len(dim.labels) for dim in dims)) else []
    if isinstance(value, pd.Series):
        return [Dim(str(value.index.name or "index"), value.index.to_numpy())]
    if name in program.sites and getattr(value, "shape", None) == program.sites[name].shape:
        return site_dims(program, name, labels)
    return []


def by_position(name: str, program: Program, labels: Labels, *, is_setting: bool = False) -> str:
    """`name` with its labels replaced by positions, if it names an element of a site or of a setting.

    Any other name stays as it is, and is checked when the model is traced.
    """
    if not _is_element(name) or name in program.sites or name in dict(settings.leaves(program.spec.settings)):
        return name
    # A label or a site's name may itself contain a bracket, so each "[" is tried as the start of the index.
    for array in (name[:at] for at, character in enumerate(name) if character == "["):
        if is_setting:
            dims = dims_of_setting(program, array, labels)
        else:
            dims = _element_dims(program, array, labels) if array in program.sites else []
        if not dims:
            continue
        # The name may give fewer indices than the site has dims, as when it names a row of a multivariate
        # site.
        words = [word.strip() for word in name[len(array) + 1 : -1].split(",")]
        if not all(map(str.isdecimal, words)):
            return f"{array}{list(position_of(name, array, dims[: len(words)]))}"
        for dim, word in zip(dims, words, strict=False):
            dim.check_position(word, name)
    return name


@dataclass(frozen=True)
class Naming:
    """Turns labels into positions in changes to the runs `pooled`. `labels` include the runs' own."""

    pooled: PooledDraws
    labels: Labels

    @classmethod
    def of(cls, pooled: PooledDraws, given: Labels) -> "Naming":
        """A naming in which the dims and coords that the user has `given` override the first run's."""
        recording = pooled.runs[0].recording
        dims, coords = {**recording.dims, **given.dims}, {**recording.coords, **given.coords}
        return cls(pooled, Labels(dims=dims, coords=coords))

    def _program(self, change: Change) -> Program:
        """The target without its changes to elements. The shapes of its sites decide which labels apply."""
        outline = Change(_whole_only(change.settings), model=change.model)
        if not outline.settings and outline.model is None:
            return self.pooled.program
        try:
            return intake.trace_sites(inherit.spec_of(self.pooled, outline, fill=True), self.pooled.draws)
        except BiseError:
            # The error is ignored here because the whole request is checked next, and that check reports what
            # is wrong.
            return self.pooled.program

    def element(self, name: str, context: Change, *, is_setting: bool = False) -> str:
        """`name` with positions in place of labels, for the target that the change `context` makes."""
        if not _is_element(name):
            return name
        return by_position(name, self._program(context), self.labels, is_setting=is_setting)

    def _renamed(self, named: Mapping[str, T], program: Program, *, is_setting: bool = False) -> dict[str, T]:
        renamed: dict[str, T] = {}
        for name, value in named.items():
            position = by_position(name, program, self.labels, is_setting=is_setting)
            if position in renamed:
                raise BiseError(f"{name!r} is the element {position!r}, which is given twice. Give it once.")
            renamed[position] = value
        return renamed

    @cached_property
    def _reorders_data(self) -> bool:
        return alignment.reorders_data(self.pooled.program)

    def weights(self, row_weights: Mapping[str, np.ndarray], context: Change) -> dict[str, np.ndarray]:
        """Row weights as plain arrays, in the order of the target's rows."""
        values: Settings = {**self.pooled.program.spec.settings, **context.settings}
        has_labels = not all(isinstance(weights, np.ndarray) for weights in row_weights.values())
        is_reordered = has_labels and self._reorders_data
        return {
            site: alignment.aligned(
                weights, values, f"row_weights[{site!r}]", self.labels.coords, is_reordered=is_reordered
            )
            for site, weights in row_weights.items()
        }

    def change(self, change: Change, context: Change) -> Change:
        """`change` with positions in place of labels. `context` is the whole change that it belongs to."""
        change = replace(change, row_weights=self.weights(change.row_weights, context))
        if not any(map(_is_element, [*change.settings, *change.priors, *change.powers])):
            return change
        program = self._program(context)
        return replace(
            change,
            settings=self._renamed(change.settings, program, is_setting=True),
            priors=self._renamed(change.priors, program),
            powers=self._renamed(change.powers, program),
        )
