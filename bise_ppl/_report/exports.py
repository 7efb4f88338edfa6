"""Data frames whose labels stay text when they are exported."""

import re
from collections.abc import Callable, Sequence

import pandas as pd

from bise_ppl._report import escaping

_NUMBERS = re.compile(r"[-+\d.e\[\], ]*|-?inf")


class Frame(pd.DataFrame):
    """A data frame that writes no formula into a spreadsheet."""

    @property
    def _constructor(self) -> type["Frame"]:
        return type(self)

    def _escaped(self, escape: Callable[[str], str]) -> pd.DataFrame:
        def of(value: object) -> object:
            return escape(value) if isinstance(value, str) else value

        frame = pd.DataFrame(self, copy=True)
        for at, dtype in enumerate(frame.dtypes):
            if dtype.kind == "O":
                frame.isetitem(at, frame.iloc[:, at].map(of))
        return frame.rename(index=of, columns=of).rename_axis(index=of, columns=of)

    def _chosen(self, columns: Sequence[str] | None) -> "Frame":
        return self if columns is None else self[list(columns)]

    def to_csv(self, *args: object, columns: Sequence[str] | None = None, **options: object) -> str | None:
        """As `pandas.DataFrame.to_csv`. A label such as `=1+1` gains an apostrophe."""
        return self._chosen(columns)._escaped(escaping.spreadsheet).to_csv(*args, **options)

    def to_excel(self, *args: object, columns: Sequence[str] | None = None, **options: object) -> None:
        """As `pandas.DataFrame.to_excel`. A label such as `=1+1` gains an apostrophe."""
        self._chosen(columns)._escaped(escaping.spreadsheet).to_excel(*args, **options)


class TextFrame(Frame):
    """A data frame of text, which also stays as it is written in LaTeX, Markdown and HTML.

    Those exports leave out an index that has no name. `to_latex(escape=False)` leaves the cells alone.
    """

    def _has_named_index(self) -> bool:
        return any(name is not None for name in self.index.names)

    def _alignment(self) -> list[str]:
        numeric = [all(_NUMBERS.fullmatch(str(cell)) for cell in column) for _, column in self.items()]
        return ["right" if each else "left" for each in numeric]

    def to_latex(
        self,
        buf: object = None,
        *,
        columns: Sequence[str] | None = None,
        escape: bool | None = None,
        **options: object,
    ) -> str | None:
        """As `pandas.DataFrame.to_latex`, with every cell and heading escaped."""
        frame = TextFrame(self._chosen(columns))
        index = options.setdefault("index", self._has_named_index())
        sides = ["left"] * frame.index.nlevels + frame._alignment() if index else frame._alignment()
        options.setdefault("column_format", "".join(side[0] for side in sides))
        escaped = frame._escaped(str if escape is False else escaping.latex_cell)
        return escaped.to_latex(buf, escape=False, **options)

    def to_markdown(self, buf: object = None, **options: object) -> str | None:
        """As `pandas.DataFrame.to_markdown`, with every cell escaped and its trailing zeros kept."""
        index = options.setdefault("index", self._has_named_index())
        if not index and len(self):
            options.setdefault("colalign", self._alignment())
        return self._escaped(escaping.markdown).to_markdown(buf, **{"disable_numparse": True, **options})

    def to_html(self, buf: object = None, **options: object) -> str | None:
        """As `pandas.DataFrame.to_html`, with dollar signs kept from a notebook's typesetting."""
        defaults = {"index": self._has_named_index(), "classes": escaping.NO_MATHS}
        return pd.DataFrame(self).to_html(buf, **(defaults | options))

    def _repr_html_(self) -> str | None:
        return self.to_html(max_rows=pd.get_option("display.max_rows"))
