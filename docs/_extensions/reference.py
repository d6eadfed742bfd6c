"""Fills each ``<!-- generated: NAME -->`` in a page with a reference made from the source."""

import re

from api_reference import api_reference
from column_reference import column_reference
from command_reference import command_reference

_GENERATORS = {"api": api_reference, "columns": column_reference, "commands": command_reference}
_PLACE = re.compile(r"^<!-- generated: (\w+) -->$", re.MULTILINE)


def _fill(app, docname, source):
    source[0], places = _PLACE.subn(lambda place: _GENERATORS[place[1]](), source[0])
    if places:
        app.env.note_reread()


def setup(app):
    """Sphinx calls this."""
    app.connect("source-read", _fill)
    return {"parallel_read_safe": True}
