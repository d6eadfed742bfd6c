"""Reading the directive's paths and options, and tying its page to the files behind them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from docutils import nodes
from docutils.parsers.rst import directives
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective

from opscope.model.errors import OpscopeError
from opscope.model.report import Report
from opscope.model.run import RUN_FILE
from opscope.render.cells import visible
from opscope.sphinx.commands import COMMANDS, analyse, parse
from opscope.sphinx.layout import keep_columns, report_nodes

_LOGGER = logging.getLogger(__name__)

_SWITCHES = ("fold", "full-names", "no-cache")
_REPEATABLE = ("peaks", "peak-flops")
_VALUED = (
    *("by", "sort", "stack-depth", "depth", "peak-bandwidth", "limit", "table"),
    *("rank", "step", "from", "to", "thread", "name", "within"),
)


class ReportDirective(SphinxDirective):
    """``.. opscope:: TRACE``, whose options are the flags of the command that it names."""

    required_arguments = 1
    final_argument_whitespace = True
    option_spec: ClassVar[dict[str, Any]] = {
        "command": lambda text: directives.choice(text, COMMANDS),
        "columns": directives.unchanged_required,
        "caption": directives.unchanged_required,
        "class": directives.class_option,
        **dict.fromkeys(_SWITCHES, directives.flag),
        **dict.fromkeys((*_VALUED, *_REPEATABLE), directives.unchanged_required),
    }

    def run(self) -> list[nodes.Node]:
        """The report as tables, or an error that names this line."""
        command = self.options.get("command", "ops")
        try:
            args = parse(command, self._inputs(_words(self.arguments[0])), self._flags())
            report = analyse(command, args)
            if "columns" in self.options:
                keep_columns(report, self.options["columns"].replace(",", " ").split())
        except OpscopeError as error:
            # Sphinx would otherwise keep the page, and not repeat the error in the next build.
            self.env.note_reread()
            raise self.error(f"opscope: {visible(str(error))}") from error
        self._warn_if_empty(report)
        # Smart quotes would change names, and turn the dashes of a flag into one.
        box = nodes.container(
            classes=["opscope", *self.options.get("class", ())], support_smartquotes=False
        )
        box += report_nodes(
            report,
            limit=args.limit,
            full_names=args.full_names,
            caption=self.options.get("caption"),
        )
        self._hide_build_folder(box)
        self.set_source_info(box)
        return [box]

    def _hide_build_folder(self, box: nodes.Element) -> None:
        """Messages name the files that were read, and readers need not see where that was."""
        folders = Path(self.env.doc2path(self.env.docname)).parent, self.env.srcdir
        prefix = re.compile("|".join(re.escape(f"{folder}{os.sep}") for folder in folders))
        for text in list(box.findall(nodes.Text)):
            if prefix.search(text):
                text.parent.replace(text, nodes.Text(prefix.sub("", text)))

    def _flags(self) -> dict[str, Sequence[str] | None]:
        flags: dict[str, Sequence[str] | None] = {}
        for name, text in self.options.items():
            if name in _SWITCHES:
                flags[name] = None
            elif name in _REPEATABLE:
                flags[name] = self._inputs(_words(text)) if name == "peaks" else _words(text)
            elif name in _VALUED:
                flags[name] = [text]
        return flags

    def _inputs(self, written: list[str]) -> list[str]:
        """Absolute paths, each of which rebuilds the page when it changes."""
        paths = [Path(self.env.relfn2path(name)[1]) for name in written]
        for path in paths:
            if path.is_dir():
                # Sphinx watches only files, and a folder can gain one.
                self.env.note_reread()
                continue
            self.env.note_dependency(str(path))
            if (record := path.with_name(RUN_FILE)).is_file():
                self.env.note_dependency(str(record))
        return list(map(str, paths))

    def _warn_if_empty(self, report: Report) -> None:
        if report.findings or any(map(len, report.tables.values())):
            return
        why = " ".join(warning.message for warning in report.warnings)
        _LOGGER.warning(
            "%s",
            visible(f"opscope: {self.arguments[0]} gives no rows. {why}".strip()),
            location=self.get_location(),
            type="opscope",
            subtype="empty",
        )


def _words(text: str) -> list[str]:
    """Split at spaces, except within double quotes."""
    return [quoted or bare for quoted, bare in re.findall(r'"([^"]+)"|(\S+)', text)]
