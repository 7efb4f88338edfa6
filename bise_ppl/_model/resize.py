"""Latent sites that gain or lose values when rows come and go.

A new value is drawn from its conditional prior. A value that the target lacks stays in the draws, and the
target gives it the run's conditional prior, which integrates to one. So the result is correct however old
values are paired with new positions. We pair those whose rows of data are equal, which keeps the weights
even.
"""

import difflib
from collections.abc import Hashable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from bise_ppl._errors import NeedsFreshDraws
from bise_ppl._model import settings, supports
from bise_ppl._model.execute import Message
from bise_ppl._types import Array


def needs_fresh_draws(cause: str) -> NeedsFreshDraws:
    """The error for a valid target that no reweighting of the runs' draws can represent."""
    return NeedsFreshDraws(f"{cause}, which no weights can follow; leave out transport=False for fresh draws")


def data_rows(
    old: settings.Settings, new: settings.Settings, had: int, has: int
) -> tuple[list[Hashable], list[Hashable]]:
    """Keys by which to compare the `had` rows of data in `old` with the `has` rows in `new`.

    A row's key joins its entries in all the settings whose length goes from `had` to `has`. Both lists are
    empty if there is no such setting.
    """
    before, after = (
        dict(settings.leaves(settings.unlabelled(old))),
        dict(settings.leaves(settings.unlabelled(new))),
    )
    names = [
        name
        for name in before.keys() & after.keys()
        if getattr(before[name], "shape", ())[:1] == (had,)
        and getattr(after[name], "shape", ())[:1] == (has,)
    ]
    columns = [_row_names(before[name], after[name]) for name in names]
    old_rows, new_rows = (zip(*(column[side] for column in columns), strict=True) for side in (0, 1))
    return list(old_rows), list(new_rows)


def _pair_rows(old: settings.Settings, new: settings.Settings, had: int, has: int) -> np.ndarray:
    """For each of the `has` new rows, the index of its match among the `had` old rows, or -1."""
    source = np.where(np.arange(has) < had, np.arange(has), -1)
    rows = data_rows(old, new, had, has)
    if rows[0][:has] != rows[1][:had]:
        source[:] = -1
        for _, old_start, old_stop, start, stop in difflib.SequenceMatcher(
            a=rows[0], b=rows[1]
        ).get_opcodes():
            paired = min(old_stop - old_start, stop - start)
            source[start : start + paired] = old_start + np.arange(paired)
    return source


def _row_names(old: Array, new: Array) -> list[list[Hashable]]:
    """Hashable keys for a setting's old and new rows, equal where the rows agree in the coarser precision."""
    sides = np.asarray(old), np.asarray(new)
    if not all(side.dtype.kind in "fiub" for side in sides):
        return [list(map(repr, side)) for side in sides]
    dtype = np.float32 if any(side.dtype == np.float32 for side in sides) else np.float64
    return [[row.tobytes() for row in side.astype(dtype)] for side in sides]


@dataclass(frozen=True)
class Resize:
    """How a site's old values fill its new shape: the old index along each axis, or -1 for none."""

    sources: tuple[np.ndarray, ...]
    old_shape: tuple[int, ...]

    @classmethod
    def between(
        cls,
        name: str,
        had: tuple[int, ...],
        has: tuple[int, ...],
        old: settings.Settings,
        new: settings.Settings,
    ) -> "Resize":
        """The resizing of a site whose shape is `had` under the settings `old`, and `has` under `new`."""
        if len(had) != len(has):
            raise needs_fresh_draws(f"the latent site {name!r} has shape {has}, but {had} in the runs")
        return cls(
            tuple(
                np.arange(m) if n == m else _pair_rows(old, new, n, m) for n, m in zip(had, has, strict=True)
            ),
            had,
        )

    def padded(self, value: Array) -> Array:
        """The old values in the new shape, with any value in the new places."""
        return value[np.ix_(*(np.maximum(source, 0) for source in self.sources))]

    @property
    def fresh(self) -> np.ndarray:
        """Where, in the new shape, no old value belongs."""
        kept = np.zeros([len(source) for source in self.sources], bool)
        kept[np.ix_(*(source >= 0 for source in self.sources))] = True
        return ~kept

    @property
    def lost(self) -> np.ndarray:
        """Which old values have no place in the new shape."""
        kept = np.zeros(self.old_shape, bool)
        by_axis: list[np.ndarray] = [source[source >= 0] for source in self.sources]
        places = np.ix_(*by_axis)
        kept[places] = True
        return ~kept


def conditional_log_prob(site: Message, which: np.ndarray) -> Array:
    """The log prior density, given the earlier sites, of a site's values where the mask `which` is true."""
    fn = supports.base(site["fn"])
    event = tuple(range(which.ndim - fn.event_dim, which.ndim))
    if (which.any(axis=event) != which.all(axis=event)).any():
        raise needs_fresh_draws(
            f"the latent site {site['name']!r} changes size, and {type(fn).__name__} draws its values jointly"
        )
    return jnp.where(which.any(axis=event), fn.log_prob(supports.onto_support(fn, site["value"])), 0.0)


def check_proper(site: Message) -> None:
    """Refuse a site that changes size and has no prior to draw from."""
    if isinstance(supports.base(site["fn"]), dist.ImproperUniform):
        raise needs_fresh_draws(
            f"the latent site {site['name']!r} gains or loses values, and its prior is improper"
        )
