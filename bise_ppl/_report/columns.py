"""The columns of a report's tables, and their layout as plain text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from bise_ppl._report import text

# In plain text and in figures, a label longer than this loses its middle, to leave room for the numbers.
LONGEST_LABEL = 40


@dataclass(frozen=True)
class Column:
    """A heading and its cells. Words align left, intervals right, and numbers on their decimal points."""

    heading: str
    cells: Sequence[str]
    holds: Literal["words", "numbers", "intervals"] = "words"

    @property
    def numeric(self) -> bool:
        """Whether the column holds numbers or intervals, and so is right-aligned."""
        return self.holds != "words"

    def padded(self) -> list[str]:
        """The heading and then the cells, all of one width."""
        if self.holds == "words":
            cells = [shortened(cell) for cell in [self.heading, *self.cells]]
            width = max(map(len, cells))
            return [cell.ljust(width) for cell in cells]
        cells = [self.heading, *(_aligned(self.cells) if self.holds == "numbers" else self.cells)]
        width = max(map(len, cells))
        return [cell.rjust(width) for cell in cells]


Table: TypeAlias = Sequence[Column]


def shortened(cell: str) -> str:
    """A label in one line, without its middle if it is long."""
    cell = text.one_line(cell)
    return cell if len(cell) <= LONGEST_LABEL else f"{cell[:25]}...{cell[-12:]}"


def _aligned(cells: Sequence[str]) -> list[str]:
    """Numbers, which may each have an error, padded on the right so that their decimal points line up."""
    parts = [cell.partition(" ± ") for cell in cells]
    decimals = [len(value) - value.index(".") if "." in value else 0 for value, _, _ in parts]
    errors = [sign + error for _, sign, error in parts]
    return [
        value + " " * (max(decimals) - own) + error.ljust(max(map(len, errors)))
        for (value, _, _), own, error in zip(parts, decimals, errors, strict=True)
    ]


def words(heading: str, cells: Iterable[object]) -> Column:
    """A column of text."""
    return Column(heading, list(map(str, cells)))


def numbers(heading: str, cells: Iterable[str]) -> Column:
    """A column of numbers that are already formatted as text."""
    return Column(heading, list(cells), "numbers")


def rounded(heading: str, values: Iterable[float], errors: Iterable[float]) -> Column:
    """A column of numbers that are rounded by their errors."""
    return numbers(heading, map(text.rounded, values, errors))


def estimates(heading: str, values: Iterable[float], errors: Iterable[float]) -> Column:
    """A column of numbers with their errors."""
    return numbers(heading, map(text.with_error, values, errors))


def verdicts(cells: Iterable[str]) -> Column:
    """A column of verdicts, with "unreliable" in capitals so that it stands out."""
    return words("verdict", (cell.upper() if cell == text.UNRELIABLE else cell for cell in cells))


def lines(table: Table) -> list[str]:
    """A table as lines of plain text."""
    rows = zip(*(column.padded() for column in table), strict=True)
    return ["  ".join(row).rstrip() for row in rows]
