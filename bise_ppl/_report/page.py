"""A report's parts, and how they are shown: as text, or in a notebook as HTML."""

import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from bise_ppl._report import text
from bise_ppl._report.text import Column

# Notebooks typeset what lies between dollar signs, except inside these classes.
NO_MATHS = "tex2jax_ignore mathjax_ignore"


def _html_table(columns: Sequence[Column]) -> str:
    def row(tag: str, at: int) -> str:
        cells = (
            f'<{tag} style="text-align: {"right" if column.numeric else "left"}; white-space: nowrap">'
            f"{escape(column.cells[at].strip())}</{tag}>"
            for column in columns
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "\n".join(row("td", at) for at in range(1, len(columns[0].cells)))
    return f"<table>\n<thead>{row('th', 0)}</thead>\n<tbody>\n{body}\n</tbody>\n</table>"


@dataclass(frozen=True)
class Page:
    """A heading, tables with their footnotes, remarks, and one sentence of advice. Any may be empty."""

    heading: str
    tables: Sequence[Sequence[Column]]
    remarks: Sequence[str]
    advice: str
    footnotes: Sequence[str] = ()

    @property
    def _footnote(self) -> str:
        return " ".join(f"({note})" for note in self.footnotes)

    def as_text(self) -> str:
        """The page within `text.WIDTH` characters."""
        tables = "\n\n".join("\n".join(text.side_by_side(table)) for table in self.tables)
        parts = [
            textwrap.fill(self.heading, text.WIDTH),
            "\n".join(filter(None, [tables, text.wrapped(self._footnote)])),
            "\n".join(map(text.wrapped, self.remarks)),
            text.wrapped(self.advice),
        ]
        return "\n\n".join(filter(None, parts))

    def as_html(self) -> str:
        """The page as HTML, in which every name stays text."""
        parts = [f"<p><strong>{escape(self.heading)}</strong></p>"] if self.heading else []
        parts += map(_html_table, self.tables)
        if self.footnotes:
            parts.append(f"<p><small>{escape(self._footnote)}</small></p>")
        parts += [f"<p>{escape(remark)}</p>" for remark in self.remarks]
        if self.advice:
            parts.append(f"<p><strong>{escape(self.advice)}</strong></p>")
        return "\n".join([f'<div class="{NO_MATHS}">', *parts, "</div>"])

    def show(self) -> None:
        """Print the page, or display it where printing would go to a notebook's cell."""
        # Asking the stream, and not IPython, keeps the text for a notebook that redirects its output.
        if not type(sys.stdout).__module__.startswith("ipykernel"):
            print(self.as_text())
            return
        from IPython.display import display

        display({"text/plain": self.as_text(), "text/html": self.as_html()}, raw=True)
