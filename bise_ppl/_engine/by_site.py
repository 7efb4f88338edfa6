"""Arrays by site, with a row for each target."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class BySite:
    """`arrays` `(target, ...)` for `count` targets, as a labelled result will hold them.

    Alternatives may differ in their sites and in the sites' sizes. What a target lacks is NaN, so integers
    become floats. But if they are `codes`, they keep their type, and -1 stands for none.
    """

    count: int
    codes: bool = False
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def fill(self, rows: np.ndarray, arrays: Mapping[str, np.ndarray]) -> None:
        """Store some sites for some targets. With one target in all, the arrays keep their types."""
        for name, values in arrays.items():
            if self.count == 1:
                self.arrays[name] = np.array(values)
            else:
                index: list[np.ndarray | slice] = [rows, *(slice(length) for length in values.shape[1:])]
                self._with_room(name, values)[tuple(index)] = values

    def _with_room(self, name: str, values: np.ndarray) -> np.ndarray:
        """A site's array, made or enlarged so that rows like those of `values` fit."""
        old = self.arrays.get(name)
        shape = values.shape[1:] if old is None else tuple(map(max, old.shape[1:], values.shape[1:]))
        if old is None or shape != old.shape[1:]:
            is_code = self.codes and values.dtype.kind == "i"
            dtype = values.dtype if is_code else np.result_type(values.dtype, np.float32)
            self.arrays[name] = np.full((self.count, *shape), -1 if is_code else np.nan, dtype)
            if old is not None:
                self.arrays[name][tuple(map(slice, old.shape))] = old
        return self.arrays[name]

    def put(self, rows: np.ndarray, other: "BySite", other_rows: np.ndarray) -> None:
        """Replace all that some targets have by the rows of `other`."""
        if self.count == 1:
            self.arrays.clear()
        for name, values in self.arrays.items():
            if name not in other.arrays or other.arrays[name].shape[1:] != values.shape[1:]:
                values[rows] = np.nan if values.dtype.kind == "f" else -1
        self.fill(rows, {name: values[other_rows] for name, values in other.arrays.items()})
