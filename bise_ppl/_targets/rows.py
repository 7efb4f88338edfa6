"""A model's rows: their log likelihoods, weights and names.

A row is one datum: an event of an observed site, together with any factors and summed-out sites that belong
to it. A cell that is masked, or filled with latent values, is no row.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress, product

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.graph import Key
from bise_ppl._model import alignment, elements, observations, pointwise
from bise_ppl._model.density import Draws
from bise_ppl._model.parts import Parts, Role, rows_key
from bise_ppl._model.program import Program
from bise_ppl._model.settings import Settings, show
from bise_ppl._result.labels import Labels
from bise_ppl._targets import naming, scored
from bise_ppl._targets.change import Change, is_count
from bise_ppl._types import Shape


def _with_axes(array: np.ndarray, rank: int) -> np.ndarray:
    """`array` with axes of length one at its end, up to `rank` axes."""
    return array.reshape(array.shape + (1,) * (rank - array.ndim))


def _any_within(flags: np.ndarray, shape: Shape) -> np.ndarray:
    """For each cell of `shape`, whether any of its elements is flagged."""
    flags = flags.any(axis=tuple(range(len(shape), flags.ndim)))
    shared = tuple(axis for axis in range(-flags.ndim, 0) if shape[axis] == 1)
    return np.broadcast_to(flags.any(axis=shared, keepdims=True), shape)


@dataclass(frozen=True, eq=False)
class SiteRows:
    """The rows of one site.

    Attributes
    ----------
    terms
        The graph's outputs that add up to the rows' log likelihoods, with their shapes. The site's own term
        comes first. A factor with more axes than that term has several elements in each row.
    members
        The sites that take a row's weight, and how many axes each one's weights need.
    is_row
        Which cells of the site hold a row.
    time_axis
        The axis along which time runs, if that is known.
    axes
        The site's axes in words, for an error message.
    """

    name: str
    terms: Mapping[Key, Shape]
    members: Mapping[str, int]
    is_row: np.ndarray
    time_axis: int | None
    axes: str

    @classmethod
    def of(cls, program: Program, name: str, time: str | int | None, labels: Labels) -> "SiteRows":
        """The rows of the site `name`. If `time` runs along an axis of its events, each element is a row."""
        graph, site = program.graph, program.sites[name]
        key = rows_key(graph, name)
        axis = _time_axis(program, name, graph.shapes[key].shape, time, labels)
        if axis is not None and axis >= graph.shapes[key].ndim:
            key = ("elements", name)
        shape, factors = graph.shapes[key].shape, program.parts.row_terms(name)
        terms = {key: shape} | {("term", other): graph.shapes["term", other].shape for other in factors}
        short = [other for other in factors if len(terms["term", other]) < len(shape)]
        if short:
            raise BiseError(f"The factor {short[0]!r} has no term for each step of {name!r}. Give it one.")

        # A censored row is masked in its observed site, and has its likelihood in a factor. So a cell is a
        # row if either the site or one of its factors counts it.
        own = site.members or (name,)
        holders = [*own, *(other for other in factors if graph.depends_on(("term", other)))]
        is_row = np.zeros(shape, bool)
        for holder in holders:
            is_row |= _any_within(observations.multipliers(graph, holder, program.sites[holder]) > 0, shape)
        members = dict.fromkeys(own, len(shape)) | {other: len(terms["term", other]) for other in factors}
        return cls(
            name,
            terms,
            members,
            is_row,
            axis,
            _axes_in_words(program, name, max(site.elements, site.shape, key=len)),
        )

    @property
    def shape(self) -> Shape:
        """The shape of the site's cells."""
        return self.is_row.shape

    def one_for_each(self, by_site: Mapping[str, ArrayLike], what: str) -> np.ndarray:
        """Each row's weight or power, from the values `by_site`. `what` names them in an error message.

        All the sites that make up a row must give it the same value.
        """
        found = []
        for member in self.members:
            given = np.asarray(by_site.get(member, by_site.get(self.name, 1.0)), float)
            # Weights that are given for each element are accepted if they are equal within each row.
            within_rows = tuple(range(len(self.shape), given.ndim))
            if not np.ptp(given, axis=within_rows).any():
                given = given.max(axis=within_rows)
            if not elements.broadcasts(given.shape, self.shape):
                raise BiseError(
                    f"The {what} of {member!r} have shape {given.shape}, so they differ within its rows, "
                    f"which have shape {self.shape}. A row is left out whole, and needs one weight."
                )
            found.append(np.broadcast_to(given, self.shape)[self.is_row])
        if any((other != found[0]).any() for other in found[1:]):
            raise BiseError(f"The sites {list(self.members)} make one row, so give them the same {what}.")
        return found[0]


def _time_axis(
    program: Program, name: str, rows: Shape, time: str | int | None, labels: Labels
) -> int | None:
    """The axis of a site's elements that is time, as named by the user or inferred from the site."""
    site = program.sites[name]
    shape = rows if site.summed_out else program.graph.shapes["elements", name].shape
    if time is None:
        long = [axis for axis, size in enumerate(rows) if size > 1]
        if site.stacked or not long:
            return 0 if rows else None
        # If a row holds several values, it may be one unit's whole series, with time running within the row.
        has_one_value = math.prod(site.shape) <= math.prod(rows)
        return long[0] if len(long) == 1 and has_one_value else None
    dims = labels.site_dims(name, len(shape))
    if isinstance(time, str) and time in site.plates[: len(shape)]:
        return site.plates.index(time)
    if isinstance(time, str) and time in dims:
        return dims.index(time)
    if isinstance(time, str) or not is_count(time) or not -len(shape) <= time < len(shape):
        raise BiseError(
            f"time must be a plate, a dim or the number of an axis of {name!r}, not {show(time)}. "
            f"Its axes are {_axes_in_words(program, name, shape)}."
        )
    return int(time) % len(shape)


def _axes_in_words(program: Program, name: str, shape: Shape) -> str:
    plates = [*program.sites[name].plates, *[None] * len(shape)]
    return ", ".join(f"{plates[axis] or axis!r} ({size} long)" for axis, size in enumerate(shape)) or "none"


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows of the sites that are scored, end to end, with the target's own weight and power for each."""

    groups: Sequence[SiteRows]
    weights: np.ndarray
    powers: np.ndarray
    parts: Parts = field(repr=False)
    # The model's settings and the labels are kept to name the rows, and to match labelled folds to them.
    settings: Settings = field(repr=False)
    labels: Labels = field(repr=False)
    # This is true if the model reorders its labelled data, whose index then does not label the rows.
    is_reordered: bool

    @classmethod
    def of(
        cls,
        program: Program,
        site: str | Sequence[str] | None = None,
        *,
        time: str | int | None = None,
        labels: Labels | None = None,
        option: str = "site",
        summed: bool = False,
    ) -> "Rows":
        """The rows of `site`, or of every site that has some.

        `option` is the name of the user's argument for `site`, for error messages. With `summed`, a
        likelihood that is one number counts as a row, and one row is enough.
        """
        labels = labels or Labels()
        if site is None:
            names = scored.default_sites(program, option, summed=summed)
        else:
            names = scored.named_sites(program, site, option)
        groups = [SiteRows.of(program, name, time, labels) for name in names]
        if sum(group.is_row.sum() for group in groups) < (1 if summed else 2):
            raise scored.too_few_rows(program, names)
        weights = np.concatenate([group.one_for_each(program.row_weights, "row_weights") for group in groups])
        powers = np.concatenate([group.one_for_each(program.site_powers(), "powers") for group in groups])
        is_reordered = alignment.reorders_data(program)
        return cls(groups, weights, powers, program.parts, program.spec.settings, labels, is_reordered)

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def sites(self) -> list[str]:
        """The sites that are scored."""
        return [group.name for group in self.groups]

    @property
    def counts(self) -> np.ndarray:
        """What multiplies each row's plain log likelihood in the target."""
        return self.weights * self.powers

    @property
    def keys(self) -> list[Key]:
        """The graph's outputs that hold the rows."""
        return [key for group in self.groups for key in group.terms]

    @cached_property
    def of_element(self) -> np.ndarray:
        """For the elements of `keys`, laid end to end, the row that each belongs to, or -1."""
        by_key = [
            np.broadcast_to(_with_axes(numbers, len(shape)), shape).ravel()
            for group, numbers in zip(self.groups, self._in_cells(np.arange(len(self)), -1), strict=True)
            for shape in group.terms.values()
        ]
        return np.concatenate(by_key)

    @cached_property
    def _is_row(self) -> np.ndarray:
        return np.concatenate([group.is_row.ravel() for group in self.groups])

    @cached_property
    def _cells(self) -> np.ndarray:
        return np.flatnonzero(self._is_row)

    def log_likelihoods(
        self,
        program: Program,
        draws: Draws,
        memory: float,
        order: np.ndarray | None = None,
        *,
        width: int | None = None,
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """The log likelihoods of the rows `order`, or of all the rows, a few rows at a time.

        Each item is a slice of those rows and their values `(draw, row)`. It has at most `width` rows, and
        takes at most an eighth of `memory`. `program` may be any whose sites have these shapes. Its row
        weights count, and its powers do not.
        """
        cells = self._cells if order is None else self._cells[order]
        sums = [tuple(group.terms) for group in self.groups]
        return pointwise.windows(program.graph, sums, draws, memory, cells, width)

    def names(self) -> np.ndarray:
        """A name for each row, such as "y[3]", "y[Ohio]" or "y[year=2020]"."""
        names, data = [], {} if self.is_reordered else self.settings
        for group in self.groups:
            axes = [dim.words for dim in naming.row_dims(group.name, group.shape, self.labels, data)]
            indexes = compress(product(*axes), group.is_row.ravel())
            names += [f"{group.name}[{', '.join(index)}]" if index else group.name for index in indexes]
        return np.array(names)

    def notes(self, program: Program, site: object) -> list[str]:
        """Notes on what in the likelihood is not scored. `site` is the user's choice of sites, or None."""
        passed_over = program.parts.named(Role.SUMMED, Role.AMBIGUOUS) if site is None else []
        notes = [
            f"{name!r} is one number, so it is not scored, and stays in every fold"
            for name in passed_over
            if name not in self.sites
        ]
        for group in self.groups:
            if not group.is_row.all():
                notes.append(
                    f"the masked or imputed cells of {group.name!r}, {np.sum(~group.is_row):,} of "
                    f"{group.is_row.size:,}, are not scored"
                )
        return notes

    def attrs(self) -> dict[str, str]:
        """Which sites were treated as prior and which as rows, as text for a result's attributes."""
        return self.parts.attrs() | {"row_sites": ", ".join(self.sites)}

    def plain(self, change: Change) -> Change:
        """`change`, with a weight of 1 on every row."""
        return change if (self.weights == 1).all() else self.weighted(change, np.ones(len(self)))

    def weighted(self, change: Change, weights: np.ndarray) -> Change:
        """`change`, with these weights on the rows."""
        return replace(change, row_weights={**change.row_weights, **self.by_site(weights)})

    def by_site(self, values: np.ndarray, fill: float = 1.0) -> dict[str, np.ndarray]:
        """`values`, one for each row, as an array for each site in the rows. Other cells get `fill`."""
        return {
            member: _with_axes(cells, rank)
            for group, cells in zip(self.groups, self._in_cells(values, fill), strict=True)
            for member, rank in group.members.items()
        }

    def _in_cells(self, values: np.ndarray, fill: float) -> list[np.ndarray]:
        cells = np.full(len(self._is_row), fill, np.result_type(values, fill))
        cells[self._cells] = values
        by_group = np.split(cells, np.cumsum([group.is_row.size for group in self.groups])[:-1])
        return [part.reshape(group.shape) for group, part in zip(self.groups, by_group, strict=True)]

    def spread(self, labels: object) -> np.ndarray:
        """The user's fold labels as one for each row. Labels for a site's first axes cover its later axes."""
        if isinstance(labels, Mapping):
            if not set(self.sites) <= labels.keys() <= {*self.sites, *self.parts.hosts}:
                raise BiseError(
                    f"folds must have labels for just the sites that are scored, {self.sites}, not "
                    f"for {list(labels)}. Choose those with site=."
                )
            return np.concatenate(
                [_labels_of(each, self._aligned(labels[each.name])) for each in self.groups]
            )
        labels = self._aligned(labels)
        if labels.shape == self._is_row.shape:
            return labels[self._cells]
        # One label for each row, and one for each cell of a site, can be the same number: two sites with
        # complementary masks have as many rows together as each has cells. In that case the labels are read
        # as one for each cell.
        fits_each_site = all(labels.shape == group.shape[: labels.ndim] for group in self.groups)
        if labels.shape == (len(self),) and not fits_each_site:
            return labels
        return np.concatenate([_labels_of(group, labels) for group in self.groups])

    def _aligned(self, labels: object) -> np.ndarray:
        if isinstance(labels, list) and labels and all(isinstance(label, tuple) for label in labels):
            # Each tuple is one label, as from `zip(site, year)`.
            labels = pd.Index(labels, tupleize_cols=False)
        try:
            return alignment.aligned(
                labels, self.settings, "folds", self.labels.coords, is_reordered=self.is_reordered
            )
        except ValueError as error:
            if isinstance(error, BiseError):
                raise
            raise BiseError(f"folds must have one label for each row, not {show(labels)}.") from None


def _labels_of(group: SiteRows, labels: np.ndarray) -> np.ndarray:
    """A label for each of one site's rows, from labels for its cells, for its first axes, or for its rows."""
    if labels.shape == (group.is_row.size,):
        return labels[group.is_row.ravel()]
    if labels.ndim and labels.shape == group.shape[: labels.ndim]:
        return np.broadcast_to(_with_axes(labels, len(group.shape)), group.shape)[group.is_row]
    if labels.shape == (group.is_row.sum(),):
        return labels
    raise BiseError(
        f"folds needs a label for each row, but has shape {labels.shape}, and the rows of {group.name!r} "
        f"have shape {group.shape}. Give a number of folds, such labels, or a dict of them by site."
    )
