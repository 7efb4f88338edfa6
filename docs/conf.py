"""Sphinx's settings. The build needs no network."""

from importlib import metadata

project = "bise_ppl"
release = metadata.version(project)

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "tables"]
myst_heading_anchors = 3

# Docstrings put code between single backticks, as the pages do.
default_role = "code"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
napoleon_google_docstring = False
napoleon_use_rtype = False

html_theme = "furo"
html_title = project
html_show_copyright = False
