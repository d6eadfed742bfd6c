"""The table of findings, from their rules. Run this file to rewrite it in the manual.

It is kept in the page's source, so that it can be read without building the manual.
"""

import re
from pathlib import Path

from opscope.analyses.findings.ranking import RULES

PAGE = Path(__file__).parents[1] / "summary-idle.md"
_TABLE = re.compile(r"^\| `code` \| Fires when \|.*\n(\|.*\n)*", re.MULTILINE)


def with_current_table(page):
    """The page's text, with the table as the rules now give it."""
    rows = "".join(
        f"| `{rule.code}` | {rule.condition} | `{rule.shown_by}` |\n"
        for rule in sorted(RULES, key=lambda rule: rule.code)
    )
    table = f"| `code` | Fires when | See |\n|---|---|---|\n{rows}"
    text, places = _TABLE.subn(lambda _: table, page)
    assert places == 1
    return text


if __name__ == "__main__":
    PAGE.write_text(with_current_table(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
