"""Latent sites that gain or lose values when rows come and go.

A new value is drawn from its conditional prior. A lost one stays in the draws, and the target is given the
run's conditional prior for it, which integrates to one. Any pairing of old values with new ones is then
correct. Pairing those whose data rows are equal is what keeps the weights even.
"""

import difflib
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from bise_ppl._errors import BiseError
from bise_ppl._model import settings, supports
from bise_ppl._model.execute import Message


def _pair_rows(old: settings.Settings, new: settings.Settings, had: int, has: int) -> np.ndarray:
    """For each of `has` new rows, the one of the `had` old rows that it was, or -1."""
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
    source = np.where(np.arange(has) < had, np.arange(has), -1)
    rows = [
        list(zip(*(map(_row_name, np.asarray(side[name])) for name in names), strict=True))
        for side in (before, after)
    ]
    if rows[0][:has] != rows[1][:had]:
        source[:] = -1
        for _, old_start, old_stop, start, stop in difflib.SequenceMatcher(
            a=rows[0], b=rows[1]
        ).get_opcodes():
            paired = min(old_stop - old_start, stop - start)
            source[start : start + paired] = old_start + np.arange(paired)
    return source


def _row_name(row: Any) -> Any:
    row = np.asarray(row)
    return row.astype(np.float32).tobytes() if row.dtype.kind in "fiub" else repr(row)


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
        """The resizing of a site whose shape goes from `had` to `has` with the settings."""
        if len(had) != len(has):
            raise BiseError(
                f"the latent site {name!r} has shape {has}, but {had} in the runs; that needs a refit"
            )
        return cls(
            tuple(
                np.arange(m) if n == m else _pair_rows(old, new, n, m) for n, m in zip(had, has, strict=True)
            ),
            had,
        )

    def padded(self, value: Any) -> Any:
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
        kept[np.ix_(*(source[source >= 0] for source in self.sources))] = True
        return ~kept


def conditional_log_prob(site: Message, which: np.ndarray) -> Any:
    """The log density of drawing `which` of a site's values from its prior, given the sites before it."""
    fn = supports.base(site["fn"])
    event = tuple(range(which.ndim - fn.event_dim, which.ndim))
    if (which.any(axis=event) != which.all(axis=event)).any():
        raise BiseError(
            f"the latent site {site['name']!r} changes size, and {type(fn).__name__} draws its values "
            "jointly; that needs a refit"
        )
    return jnp.where(which.any(axis=event), fn.log_prob(supports.onto_support(fn, site["value"])), 0.0)


def check_proper(site: Message) -> None:
    """Refuse a site that changes size and has no prior to draw from."""
    if isinstance(supports.base(site["fn"]), dist.ImproperUniform):
        raise BiseError(
            f"the latent site {site['name']!r} gains or loses values, and its prior is improper; "
            "that needs a refit"
        )
