"""One page of a report, and its layout as plain text."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from bise_ppl._report import columns, text
from bise_ppl._report.columns import Table


@dataclass(frozen=True)
class Page:
    """A heading, tables with their footnotes, remarks, and one sentence of advice. Any may be empty.

    The `caption` names the tables in a file. Plain text has no use for it.
    """

    heading: str
    tables: Sequence[Table] = ()
    remarks: Sequence[str] = ()
    advice: str = ""
    footnotes: Sequence[str] = ()
    caption: str = ""

    @property
    def footnote(self) -> str:
        """All the footnotes in one line."""
        return " ".join(f"({note})" for note in self.footnotes)

    def as_text(self) -> str:
        """The page as plain text, with its sentences wrapped at `text.WIDTH` characters."""
        tables = "\n\n".join("\n".join(columns.lines(table)) for table in self.tables)
        parts = [
            textwrap.fill(self.heading, text.WIDTH),
            "\n".join(filter(None, [tables, text.wrapped(self.footnote)])),
            "\n".join(map(text.wrapped, self.remarks)),
            text.wrapped(self.advice),
        ]
        return "\n\n".join(filter(None, parts))
