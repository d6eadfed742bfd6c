"""The manual. Build it with ``make docs``; it needs no network."""

import sys
from pathlib import Path

from opscope import __version__

sys.path.insert(0, str(Path(__file__).parent / "_extensions"))

project = "opscope"
release = __version__

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
    "opscope.sphinx",
    "recipes",
    "reference",
]
exclude_patterns = ["_build", "**/opscope-runs"]
myst_enable_extensions = ["deflist"]
myst_heading_anchors = 4
# They would turn the two dashes of a flag into one.
smartquotes = False

nitpicky = True
# Annotations also name other projects' types and our private ones, which have no page here.
nitpick_ignore_regex = [("py:(class|data|obj|exc)", r"(?!opscope\.\w+$).*")]
toc_object_entries_show_parents = "hide"
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
napoleon_use_ivar = True

html_theme = "furo"
html_title = f"opscope {release}"
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_show_copyright = False
html_copy_source = False
copybutton_exclude = ".linenos, .gp, .go"
copybutton_selector = "div:not(.output) > div.highlight > pre"
