"""Sphinx settings. Build with `sphinx-build -W docs docs/_build`."""

project = "npreg"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
exclude_patterns = ["_build"]
html_theme = "furo"
default_role = "code"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
