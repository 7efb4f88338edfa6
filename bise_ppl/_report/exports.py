"""Data frames whose labels stay text when they are exported."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd

from bise_ppl._report import escaping

_NUMBERS = re.compile(r"[-+\d.e\[\], ]*|-?inf")


class Frame(pd.DataFrame):
    """A data frame that escapes its text on export, so that labels appear as they were written."""

    @property
    def _constructor(self) -> type["Frame"]:
        return type(self)

    def _escaped(self, escape: Callable[[str], str], columns: Sequence[str] | None = None) -> pd.DataFrame:
        """A copy with `escape` applied to all its text. It has only `columns`, if those are given."""

        def of(value: object) -> object:
            return escape(value) if isinstance(value, str) else value

        frame = pd.DataFrame(self if columns is None else self[list(columns)], copy=True)
        for at, dtype in enumerate(frame.dtypes):
            if dtype.kind == "O":
                frame.isetitem(at, frame.iloc[:, at].map(of))
        return frame.rename(index=of, columns=of).rename_axis(index=of, columns=of)

    def to_csv(self, *args: object, columns: Sequence[str] | None = None, **options: object) -> str | None:
        """As `pandas.DataFrame.to_csv`. A label such as `=1+1` gains an apostrophe."""
        return self._escaped(escaping.spreadsheet, columns).to_csv(*args, **options)

    def to_excel(self, *args: object, columns: Sequence[str] | None = None, **options: object) -> None:
        """As `pandas.DataFrame.to_excel`. A label such as `=1+1` gains an apostrophe."""
        self._escaped(escaping.spreadsheet, columns).to_excel(*args, **options)

    def to_latex(
        self,
        buf: object = None,
        *,
        columns: Sequence[str] | None = None,
        escape: bool | None = None,
        formatters: Mapping[str, object] | Sequence[object] | None = None,
        **options: object,
    ) -> str | None:
        """As `pandas.DataFrame.to_latex`, with every cell and heading escaped unless `escape=False`."""
        escaped = str if escape is False else escaping.latex_cell
        if isinstance(formatters, Mapping):
            formatters = {escaped(name): each for name, each in formatters.items()}
        return self._escaped(escaped, columns).to_latex(buf, escape=False, formatters=formatters, **options)

    def to_markdown(self, buf: object = None, **options: object) -> str | None:
        """As `pandas.DataFrame.to_markdown`, with every cell escaped."""
        return self._escaped(escaping.markdown).to_markdown(buf, **options)

    def to_html(self, buf: object = None, **options: object) -> str | None:
        """As `pandas.DataFrame.to_html`, marked so that notebooks do not read dollar signs as maths."""
        return pd.DataFrame(self).to_html(buf, **{"classes": escaping.NO_MATHS, **options})

    def _repr_html_(self) -> str | None:
        html = pd.DataFrame(self)._repr_html_()
        return html and f'<div class="{escaping.NO_MATHS}">{html}</div>'


class TextFrame(Frame):
    """A table of formatted text. Its exports right-align numbers, and leave out an index with no name."""

    def _has_named_index(self) -> bool:
        return any(name is not None for name in self.index.names)

    def _alignment(self) -> list[str]:
        numeric = [all(_NUMBERS.fullmatch(str(cell)) for cell in column) for _, column in self.items()]
        return ["right" if each else "left" for each in numeric]

    def to_latex(self, buf: object = None, **options: Any) -> str | None:
        """As `Frame.to_latex`."""
        columns, index = options.get("columns"), options.setdefault("index", self._has_named_index())
        sides = (self if columns is None else self[list(columns)])._alignment()
        sides = ["left"] * self.index.nlevels + sides if index else sides
        options.setdefault("column_format", "".join(side[0] for side in sides))
        return super().to_latex(buf, **options)

    def to_markdown(self, buf: object = None, **options: object) -> str | None:
        """As `Frame.to_markdown`, with trailing zeros kept."""
        index = options.setdefault("index", self._has_named_index())
        if not index and len(self):
            options.setdefault("colalign", self._alignment())
        return super().to_markdown(buf, **{"disable_numparse": True, **options})

    def to_html(self, buf: object = None, **options: object) -> str | None:
        """As `Frame.to_html`."""
        return super().to_html(buf, **{"index": self._has_named_index(), **options})

    def _repr_html_(self) -> str | None:
        return self.to_html(max_rows=pd.get_option("display.max_rows"))
