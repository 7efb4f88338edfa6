"""Names for the elements of a labelled array: "theta[Ohio]" and "b[dose=1]" by label, and "b[1]" by position.

Changes, tables and figures all read names here, so that a name means one element everywhere.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bise_ppl._errors import RequestError, unknown_name


def _is_whole(word: str) -> bool:
    return word.removeprefix("-").isdecimal()


@dataclass(frozen=True)
class Dim:
    """One axis of an array, with its `labels`."""

    name: str
    labels: np.ndarray

    @cached_property
    def _texts(self) -> list[str]:
        return [str(label) for label in self.labels]

    @cached_property
    def _is_renumbered(self) -> bool:
        """Whether some labels are whole numbers that are not their positions, so that "1" could be either."""
        texts = [text.removesuffix(".0") for text in self._texts]
        return any(_is_whole(text) and int(text) != position for position, text in enumerate(texts))

    @property
    def words(self) -> list[str]:
        """The text that names each element along this axis."""
        return [
            f"{self.name}={text}" if self._is_renumbered and _is_whole(text) else text for text in self._texts
        ]

    def _labelled(self, word: str) -> list[int]:
        """The positions whose label is `word`. Numbers and dates match by value, however they are spelt."""
        matches = np.array(self._texts) == word
        if not matches.any() and self.labels.dtype.kind in "fiuM":
            with suppress(ValueError):
                value = np.datetime64(word) if self.labels.dtype.kind == "M" else float(word)
                matches = self.labels == value
        return np.flatnonzero(matches).tolist()

    def check_position(self, word: str, name: str) -> None:
        """Refuse a bare whole number in the element's `name`, if it could be taken for a label."""
        if self._is_renumbered:
            meant = [*self._labelled(word), int(word) if int(word) < len(self.labels) else 0]
            ways = " or ".join(dict.fromkeys(f"{self.name}={self._texts[position]}" for position in meant))
            raise RequestError(
                f"In {name!r}, {word} could be a position or a label, since the labels of {self.name!r} are "
                f"other whole numbers. Write the label with its dim, as in {ways}."
            )

    def position(self, word: str, name: str) -> int | None:
        """The position on this axis that `word` means, or None. Errors quote the element's full `name`."""
        if word.isdecimal():
            self.check_position(word, name)
            return int(word) if int(word) < len(self.labels) else None
        dim, _, label = word.partition("=")
        found = self._labelled(word) or (self._labelled(label.strip()) if dim.strip() == self.name else [])
        if len(found) > 1:
            raise RequestError(
                f"{name!r} is ambiguous, since {self.name!r} has the label {word!r} more than once."
            )
        return found[0] if found else None


def _splits(text: str, count: int) -> Iterator[list[str]]:
    """The ways to cut `text` at commas into `count` words. A label may hold commas of its own."""
    if count == 1:
        yield [text.strip()]
        return
    for cut in (at for at, character in enumerate(text) if character == ","):
        for rest in _splits(text[cut + 1 :], count - 1):
            yield [text[:cut].strip(), *rest]


def _in_order(words: list[str], dims: Sequence[Dim]) -> list[str]:
    """Put `words` in the order of `dims`, if each of them names its dim, as "dose=1" does."""
    by_dim = {word.partition("=")[0].strip(): word for word in words if "=" in word}
    return [by_dim[dim.name] for dim in dims] if by_dim.keys() == {dim.name for dim in dims} else words


def position_of(name: str, array: str, dims: Sequence[Dim]) -> tuple[int, ...]:
    """Where the element `name` is in the array called `array`."""
    for words in _splits(name[len(array) + 1 : -1], len(dims)) if dims else ():
        found = [dim.position(word, name) for dim, word in zip(dims, _in_order(words, dims), strict=True)]
        if None not in found:
            return tuple(position for position in found if position is not None)
    # The error is given example names for the first labels along each axis. Those are enough to show the form
    # of a name and to suggest a spelling.
    examples = [
        f"{array}[{', '.join(word if other is dim else other.words[0] for other in dims)}]"
        for dim in (dims if all(len(dim.labels) for dim in dims) else ())
        for word in dim.words[:1000]
    ]
    raise unknown_name("element", name, set(examples))
