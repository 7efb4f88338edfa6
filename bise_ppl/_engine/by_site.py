"""Holds each site's values for many targets, which may differ in the sites they have and in their sizes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np


@dataclass(frozen=True)
class _Site:
    """One site's values for all the targets. Nearly always they have one shape, and fit the array `shared`.

    `shared` has a row for each target, and `is_shared` marks the rows that are filled. Values of another
    shape or kind of number go in `apart`, under their row's number. A target that is in neither lacks the
    site.
    """

    shared: np.ndarray
    is_shared: np.ndarray
    apart: dict[int, np.ndarray] = field(default_factory=dict)

    def fill(self, rows: np.ndarray, values: np.ndarray) -> None:
        if values.shape[1:] == self.shared.shape[1:] and np.can_cast(
            values.dtype, self.shared.dtype, "same_kind"
        ):
            self.shared[rows], self.is_shared[rows] = values, True
        else:
            self.apart.update(zip(rows.tolist(), values, strict=True))

    def clear(self, rows: np.ndarray) -> None:
        self.is_shared[rows] = False
        for row in self.apart.keys() & set(rows.tolist()):
            del self.apart[row]

    def padded(self, are_codes: bool) -> np.ndarray:
        if len(self.is_shared) == 1:
            return self.shared
        dtype = np.result_type(self.shared, *self.apart.values())
        is_code = are_codes and dtype.kind == "i"
        dtype, missing = (dtype, -1) if is_code else (np.result_type(dtype, np.float32), np.nan)
        if not self.apart:
            # The shared array may take most of the memory budget, so it is not copied.
            padded = self.shared.astype(dtype, copy=False)
            padded[~self.is_shared] = missing
            return padded
        by_row = {row: self.shared[row] for row in np.flatnonzero(self.is_shared).tolist()} | self.apart
        shape = [max(sizes) for sizes in zip_longest(*map(np.shape, by_row.values()), fillvalue=1)]
        padded = np.full((len(self.is_shared), *shape), missing, dtype)
        for row, values in by_row.items():
            # If this target's values have fewer axes, as when it has a scalar where others have a vector,
            # they go at position 0 of the missing axes.
            index: list[int | slice] = [row, *map(slice, values.shape), *[0] * (len(shape) - values.ndim)]
            padded[tuple(index)] = values
        return padded


@dataclass(frozen=True)
class BySite:
    """The values of some sites for `count` targets, with a row for each target."""

    count: int
    _sites: dict[str, _Site] = field(default_factory=dict)

    def fill(self, rows: np.ndarray, arrays: Mapping[str, np.ndarray]) -> None:
        """Store arrays `(target, ...)` for targets that do not have those sites yet."""
        for name, values in arrays.items():
            if name not in self._sites:
                shared = np.zeros((self.count, *values.shape[1:]), values.dtype)
                self._sites[name] = _Site(shared, np.zeros(self.count, bool))
            self._sites[name].fill(rows, values)

    def put(self, rows: np.ndarray, other: "BySite", other_rows: np.ndarray) -> None:
        """Replace every site of the targets at `rows` by what `other` holds at `other_rows`."""
        for name, site in list(self._sites.items()):
            site.clear(rows)
            if not site.apart and not site.is_shared.any():
                del self._sites[name]
        for name, site in other._sites.items():
            is_shared = site.is_shared[other_rows]
            if is_shared.any():
                self.fill(rows[is_shared], {name: site.shared[other_rows[is_shared]]})
            for at in np.flatnonzero(np.isin(other_rows, list(site.apart))):
                self.fill(rows[[at]], {name: site.apart[other_rows[at]][None]})

    def of_row(self, row: int) -> dict[str, np.ndarray]:
        """The sites that one target has, each at its own size."""
        return {
            name: site.shared[row] if site.is_shared[row] else site.apart[row]
            for name, site in self._sites.items()
            if site.is_shared[row] or row in site.apart
        }

    def padded(self, *, are_codes: bool = False) -> dict[str, np.ndarray]:
        """Each site as one array `(target, ...)`, padded to the largest size that any target gives it.

        The padding is NaN, so with several targets integers become floats. With `are_codes`, integers keep
        their type, and are padded with -1.
        """
        return {name: site.padded(are_codes) for name, site in self._sites.items()}
