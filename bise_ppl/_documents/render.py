"""A document in each format. The templates escape every value that they are given, so labels stay text."""

import re
import sys
import textwrap
import unicodedata
from collections.abc import Callable
from functools import cache

import jinja2
from markupsafe import Markup

from bise_ppl._documents.document import Document, Panel
from bise_ppl._report import escaping, text
from bise_ppl._report.columns import Table

# LaTeX prints these only as mathematics. Greek letters are found by their Unicode names.
_LATEX_SYMBOLS = {"≤": r"\leq", "≥": r"\geq", "≠": r"\neq", "≈": r"\approx", "−": "-", "∞": r"\infty"}
_GREEK = re.compile(r"GREEK (SMALL|CAPITAL) LETTER (\w+)")
_GREEK_CAPITALS = "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"


def _latex(words: str) -> str:
    """Escape text for LaTeX, and put a true minus sign before each negative number."""
    return re.sub(r"(?<![^\s\[(])-(?=\d)", "$-$", escaping.latex_cell(words))


def _latex_for(character: str) -> str:
    """What pdflatex is to print for a character that its fonts lack: a symbol, or else the code point."""
    if character in _LATEX_SYMBOLS:
        return rf"\ensuremath{{{_LATEX_SYMBOLS[character]}}}"
    greek = _GREEK.fullmatch(unicodedata.name(character, "").replace("LAMDA", "LAMBDA"))
    if greek and greek[1] == "SMALL" and "α" <= character <= "ω" and greek[2] != "OMICRON":
        return rf"\ensuremath{{\{greek[2].lower()}}}"
    if greek and greek[1] == "CAPITAL" and greek[2].title() in _GREEK_CAPITALS.split():
        return rf"\ensuremath{{\{greek[2].title()}}}"
    return f"{{[U+{ord(character):04X}]}}"


def _latex_declarations(body: str) -> Markup:
    """Preamble lines that define each non-ASCII character in `body`, which could otherwise stop pdflatex."""
    return Markup(
        "\n".join(
            rf"\ifcsname u8:\detokenize{{{each}}}\endcsname\else"
            rf"\DeclareUnicodeCharacter{{{ord(each):04X}}}{{{_latex_for(each)}}}\fi"
            for each in sorted(set(body))
            if not each.isascii()
        )
    )


def _rows(table: Table) -> list[tuple[str, ...]]:
    return list(zip(*(column.cells for column in table), strict=True))


@cache
def _environment(suffix: str) -> jinja2.Environment:
    """The Jinja environment for a format. Jinja escapes HTML itself, and we escape Markdown and LaTeX."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bise_ppl._documents"),
        undefined=jinja2.StrictUndefined,
        autoescape=suffix == ".html",
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["rows"] = _rows
    if suffix == ".html":
        return environment
    escape = _latex if suffix == ".tex" else escaping.markdown
    environment.finalize = lambda value: value if isinstance(value, Markup) else escape(str(value))
    if suffix == ".md":
        return environment
    # LaTeX also uses braces and percent signs, so its template needs other delimiters than Jinja's usual
    # ones.
    return environment.overlay(
        block_start_string="<%",
        block_end_string="%>",
        variable_start_string="<<",
        variable_end_string=">>",
        comment_start_string="<#",
        comment_end_string="#>",
    )


def as_file(document: Document, suffix: str, source_of: Callable[[Panel], Markup]) -> str:
    """The text of a file. `source_of` draws a panel, and says where the file is to find it."""
    template = _environment(suffix).get_template(f"report{suffix}.jinja")
    values = {"document": document, "source_of": cache(source_of)}
    if suffix != ".tex":
        return template.render(values)
    return template.render(values, declarations=_latex_declarations(template.render(values, declarations="")))


def as_text(document: Document) -> str:
    """The findings and the tables, as plain text."""
    parts = [textwrap.fill(document.summary, text.WIDTH)]
    for heading, sentences in document.findings.items():
        parts.append("\n".join([f"{heading}:", *(text.wrapped(f"- {each}") for each in sentences)]))
    parts.append(textwrap.fill(document.caveat, text.WIDTH))
    for section in document.sections:
        if section.title:
            parts.append(f"{section.title}\n{'-' * len(section.title)}")
        parts.append(section.page.as_text())
    return "\n\n".join(filter(None, parts))


def show(document: Document) -> None:
    """Print a document, or display it as HTML where printing would go to a notebook's cell."""
    # The test looks at the output stream, and not at IPython, so that a notebook which redirects its output
    # still gets plain text.
    if not type(sys.stdout).__module__.startswith("ipykernel"):
        print(as_text(document))
        return
    from IPython.display import display

    template = _environment(".html").get_template("notebook.html.jinja")
    html = template.render(document=document, no_maths=escaping.NO_MATHS)
    display({"text/plain": as_text(document), "text/html": html}, raw=True)
