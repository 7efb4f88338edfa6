"""Escaping of text for LaTeX, Markdown and spreadsheets, which would otherwise act on some characters."""

import re

from bise_ppl._report.text import one_line

# Notebooks typeset what lies between dollar signs, except inside these HTML classes.
NO_MATHS = "tex2jax_ignore mathjax_ignore"

_LATEX_COMMANDS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\^{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\`{}",
}
_MARKDOWN = re.compile(
    r"""[\\`*|<>$&~]
    | (?<![^\W_])_ | _(?![^\W_])      # An underscore is safe only inside a word.
    | (?<=\])[(\[]                    # Brackets are safe unless they would make a link.
    | ^\[(?=.*\]:)                    # This would define a link.
    | ^\# | ^[-+](?=[ ]) | (?<=^\d)[.)](?=[ ])   # These would start a heading or a list.
    """,
    re.VERBOSE,
)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?( ± \S+)?|-")


def latex(words: str) -> str:
    """Escape text for LaTeX."""
    words = re.sub(r"[\\~^<>|`$_%&#{}]", lambda at: _LATEX_COMMANDS.get(at[0], "\\" + at[0]), one_line(words))
    # Two hyphens, commas or apostrophes in a row would be joined into a dash or a quotation mark.
    return re.sub(r"([-,'])(?=\1)", r"\1{}", words)


def latex_cell(words: str) -> str:
    """Escape text for a cell of a LaTeX table.

    A leading bracket or star gets `{}` before it, or LaTeX would read it as an option of the line break
    above.
    """
    return ("{}" if words.lstrip().startswith(("[", "*")) else "") + latex(words)


def markdown(words: str) -> str:
    """Escape text for Markdown."""
    return _MARKDOWN.sub(r"\\\g<0>", one_line(words))


def spreadsheet(cell: str) -> str:
    """Escape text for a spreadsheet.

    A cell that would run as a formula gains a leading apostrophe, which marks it as text.
    """
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
