"""Sphinx's settings. Build the manual with `sphinx-build -W docs build/manual`."""

from sphinx.application import Sphinx

import sgdyn
from sgdyn._base.model import unsupported

project = "sgdyn"
release = sgdyn.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

default_role = "code"
autodoc_typehints = "none"
autodoc_default_options = {
    "members": True,
    # Inherited members are listed, but for those of statsmodels and the built-in types.
    "inherited-members": "GenericLikelihoodModel, LikelihoodModel, GenericLikelihoodModelResults, "
    "LikelihoodModelResults, ResultMixin, tuple",
    "exclude-members": "initialize",
}
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_rtype = False

html_theme = "furo"
html_title = f"sgdyn {release}"
html_show_copyright = False


def setup(app: Sphinx) -> None:
    """Leave out the methods of statsmodels that only raise."""
    app.connect("autodoc-skip-member", lambda *event: event[3] is unsupported or None)
