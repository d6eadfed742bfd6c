"""Building a small Sphinx project in this process."""

import io
import warnings
from pathlib import Path
from types import SimpleNamespace

from sphinx.application import Sphinx
from sphinx.util.docutils import docutils_namespace, patch_docutils

DOCS = Path(__file__).parents[2] / "docs"


def build(source, out, builder="html", config=None, **settings):
    """The exit status, the warnings and errors, the pages that were read, and their trees."""
    problems, read = io.StringIO(), []
    with patch_docutils(config), docutils_namespace(), warnings.catch_warnings():
        # Extensions' use of Sphinx's older interfaces is not ours to mend.
        warnings.filterwarnings("ignore", module="sphinx|myst_parser")
        app = Sphinx(source, config, out, out / ".trees", builder, settings, None, problems)
        app.connect("env-before-read-docs", lambda _app, _env, names: read.extend(names))
        app.build()
    return SimpleNamespace(
        status=app.statuscode, problems=problems.getvalue(), read=read, tree=app.env.get_doctree
    )
