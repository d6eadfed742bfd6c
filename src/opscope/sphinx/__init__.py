"""The ``opscope`` directive. Enable it with ``extensions = ["opscope.sphinx"]``."""

from __future__ import annotations

import zlib
from typing import TYPE_CHECKING

from opscope.model.version import VERSION

if TYPE_CHECKING:
    from sphinx.application import Sphinx
    from sphinx.util.typing import ExtensionMetadata


def setup(app: Sphinx) -> ExtensionMetadata:
    """Register the directive. Sphinx calls this."""
    from opscope.sphinx.directive import ReportDirective

    app.add_directive("opscope", ReportDirective)
    return {
        "version": VERSION,
        # Another version of opscope may give other tables, so it rebuilds every page.
        "env_version": zlib.crc32(VERSION.encode()),
        "parallel_read_safe": True,
        "parallel_write_safe": True,
    }
