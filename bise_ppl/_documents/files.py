"""Writing a document and its figures."""

import base64
import hashlib
import io
import os
import re
from pathlib import Path

from markupsafe import Markup

from bise_ppl._documents import render
from bise_ppl._documents.document import Document, Panel
from bise_ppl._errors import BiseError

# `_IMAGES` is the format of the figures in each kind of file. `_METADATA` removes their dates, so that the
# same report always gives the same bytes.
_IMAGES = {".html": "svg", ".md": "png", ".tex": "pdf"}
_METADATA = {"svg": {"Date": None}, "png": {}, "pdf": {"CreationDate": None}}
# A report has its own look, since the user's style may be dark, or need a TeX installation.
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.hashsalt": "bise_ppl",
    "pdf.fonttype": 42,
}
# These sizes are in inches: a wide panel, a small panel, the height of a named row, and the margin around the
# rows. Two small panels fill the width of a page.
_WIDE, _SMALL, _ROW, _AROUND_ROWS = (5.8, 2.9), (3.1, 2.3), 0.21, 1.3


def checked(path: object) -> Path:
    """Refuse a path to which no report can be written."""
    if not isinstance(path, str | os.PathLike):
        raise BiseError(f"path must be a string or a Path, not a {type(path).__name__}.")
    file = Path(path).expanduser()
    if file.suffix.lower() not in _IMAGES:
        raise BiseError(f"path must end in .html, .md or .tex, which {file.name!r} does not.")
    if file.is_dir():
        raise BiseError(f"{file} is a folder. Give the path of a file.")
    if not file.parent.is_dir():
        raise BiseError(f"The folder {file.parent} does not exist. Make it first.")
    return file


def _image(panel: Panel, image_format: str) -> bytes:
    import matplotlib.style
    from matplotlib.figure import Figure

    width, height = _SMALL if panel.small else _WIDE
    if panel.rows:
        height = _AROUND_ROWS + _ROW * panel.rows
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure((width, height), layout="constrained")
        panel.draw(figure.subplots())
        buffer = io.BytesIO()
        figure.savefig(buffer, format=image_format, dpi=130, metadata=_METADATA[image_format])
    return buffer.getvalue()


def _folder_name(file: Path) -> str:
    """The name of the folder for a file's figures, in characters that are safe in LaTeX and Markdown."""
    plain = re.sub(r"[^A-Za-z0-9_-]", "", file.stem)
    if plain != file.stem:
        # Two file names may be equal once their other characters are removed. A hash of the full name keeps
        # their figures in separate folders.
        plain += hashlib.sha256(os.fsencode(file.stem)).hexdigest()[:6]
    return f"{plain}_files"


def write(document: Document, file: Path) -> None:
    """Write a document. HTML embeds its figures, and Markdown and LaTeX get a folder beside the file."""
    suffix = file.suffix.lower()
    image_format, folder = _IMAGES[suffix], _folder_name(file)
    images: dict[str, bytes] = {}

    def source_of(panel: Panel) -> Markup:
        image = _image(panel, image_format)
        if suffix == ".html":
            return Markup(f"data:image/svg+xml;base64,{base64.b64encode(image).decode()}")
        name = f"{folder}/figure-{len(images) + 1}.{image_format}"
        images[name] = image
        return Markup(name)

    # Everything is drawn before anything is written, so an error leaves an earlier report whole.
    contents = render.as_file(document, suffix, source_of)
    try:
        for name, image in images.items():
            (file.parent / folder).mkdir(exist_ok=True)
            (file.parent / name).write_bytes(image)
        file.write_text(contents, encoding="utf-8")
    except OSError as error:
        raise BiseError(f"The report could not be written to {file}: {error.strerror}.") from error
