"""A report as text for a terminal or a pipe."""

import re
import sys
from collections.abc import Iterator

from opscope.model.report import Finding, Report
from opscope.render.cells import cell_width, visible
from opscope.render.terminal import Style, Terminal, wrap
from opscope.render.text_table import table_lines
from opscope.render.view import NOTHING_TO_SHOW, finding_facts, formatted_totals, table_views

# Longer lines of prose are hard to read, however wide the terminal.
_PROSE_WIDTH = 100
_NARROWEST_TERMINAL = 20
_TOTALS_GAP = "    "
_ENDS_IN_COMMAND = re.compile(r"(.*?:) (opscope .*[^.])", re.DOTALL)
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|\S)+""")


def render_text(
    report: Report,
    terminal: Terminal,
    *,
    limit: int | None,
    full_names: bool,
    with_warnings: bool = True,
) -> str:
    """Lay the report out to fit the terminal."""
    bold, dim = terminal.style("bold"), terminal.style("dim")
    width = None if terminal.width is None else max(terminal.width, _NARROWEST_TERMINAL)
    prose = min(width or _PROSE_WIDTH, _PROSE_WIDTH)
    heading = list(map(bold, wrap(visible(report.title), width or sys.maxsize)))
    blocks = [
        [line for sentence in report.lead for line in _hanging("", sentence, prose)],
        list(_totals(formatted_totals(report), prose, bold)),
    ]
    if report.findings:
        blocks.append([bold("Findings"), *_findings(report.findings, prose, dim)])
    for view in table_views(report, limit):
        title = [] if [view.title] == heading else wrap(view.title, prose)
        blocks.append([*map(bold, title), *table_lines(view, width, full_names, bold, dim)])
    remarks = list(report.notes)
    if with_warnings:
        remarks += [f"Warning: {warning.message}" for warning in report.warnings]
    blocks.append([line for remark in remarks for line in _remark(remark, prose)])
    body = [block for block in blocks if block] or [[NOTHING_TO_SHOW]]
    return "\n\n".join("\n".join(block) for block in [heading, *body])


def _hanging(label: str, text: str, width: int) -> Iterator[str]:
    paragraphs = visible(text, keep="\n").split("\n")
    for line in (line for part in paragraphs for line in wrap(part, width - len(label))):
        yield label + line
        label = " " * len(label)


def _remark(text: str, width: int) -> Iterator[str]:
    """A command at its end is continued as a shell reads it, so that it can be pasted."""
    parts = _ENDS_IN_COMMAND.fullmatch(text)
    if not parts or cell_width(text) <= width:
        yield from _hanging("", text, width)
        return
    yield from _hanging("", parts[1], width)
    first, *words = _SHELL_WORD.findall(visible(parts[2], keep="\n"))
    line = f"  {first}"
    for word in words:
        if cell_width(f"{line} {word} \\") > width:
            yield f"{line} \\"
            line = "   "
        line += f" {word}"
    yield line


def _totals(totals: list[tuple[str, str]], width: int, bold: Style) -> Iterator[str]:
    """Put short totals in as many columns as fit, and each long one on a line of its own."""
    long = [pair for pair in totals if sum(map(cell_width, pair)) + 2 > min(width, 48)]
    short = [pair for pair in totals if pair not in long]
    for height in range(1, len(short) + 1):
        stacks = [short[start : start + height] for start in range(0, len(short), height)]
        widths = [max(sum(map(cell_width, pair)) + 2 for pair in stack) for stack in stacks]
        if sum(widths) + len(_TOTALS_GAP) * (len(stacks) - 1) > width:
            continue
        for row in range(height):
            yield _TOTALS_GAP.join(
                title + " " * (room - cell_width(title + value)) + bold(value)
                for stack, room in zip(stacks, widths, strict=True)
                for title, value in stack[row : row + 1]
            )
        break
    for title, value in long:
        yield from wrap(f"{title}: {value}", width)


def _findings(findings: list[Finding], width: int, dim: Style) -> Iterator[str]:
    for number, finding in enumerate(findings, start=1):
        label = f"{number}. "
        indent = " " * len(label)
        yield from _hanging(label, finding.message, width)
        if finding.advice:
            yield from _hanging(indent, finding.advice, width)
        if facts := finding_facts(finding):
            yield from map(dim, _hanging(indent, "; ".join(facts), width))
