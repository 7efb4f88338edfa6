"""A report with its figures, before it is given a format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from bise_ppl._report.page import Page

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Panel:
    """How to `draw` one plot, with a `description` for readers who cannot see it.

    Two `small` panels fit side by side. `rows`, if not 0, is the number of labelled lines, and sets the
    height.
    """

    draw: Callable[["Axes"], object]
    description: str
    small: bool = False
    rows: int = 0


@dataclass(frozen=True)
class Figure:
    """Some panels under one caption."""

    caption: str
    panels: Sequence[Panel]


@dataclass(frozen=True)
class Section:
    """A page under a title, which may be empty, and its figures."""

    title: str
    page: Page
    figures: Sequence[Figure] = ()


@dataclass(frozen=True)
class Document:
    """A title, a `summary` of a few sentences, `findings` under their headings, a `caveat`, and sections.

    `closing` holds the final paragraphs by their titles. They are written to files, but not printed.
    """

    title: str
    sections: Sequence[Section]
    summary: str = ""
    findings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    caveat: str = ""
    closing: Mapping[str, Sequence[str]] = field(default_factory=dict)
