import json
import re

import pytest

from tests.support.commands import opscope
from tests.support.samples import CASES, answer, read

EXPECTED = json.loads((CASES / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_each_case_gives_its_outcome(name):
    case = EXPECTED[name]
    done = opscope("ops", CASES / name, "--format", "json")
    if case["outcome"] == "error":
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
        assert re.search(case["mentions"], done.stderr.replace(name, ""))
        return
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    messages = [warning["message"] for warning in report["warnings"]]
    assert len(messages) == (case["outcome"] == "warn")
    assert all(re.search(case["mentions"], message) for message in messages)
    rows = {row["name"]: row for table in report["tables"].values() for row in table}
    for operator, figures in case["rows"].items():
        assert {key: rows[operator][key] for key in figures} == figures
    assert case.get("totals", {}).items() <= report["totals"].items()


@pytest.mark.parametrize("name", [n for n, case in EXPECTED.items() if case["outcome"] != "error"])
def test_batch_size_changes_neither_figures_nor_warnings(name):
    content = (CASES / name).read_bytes()
    for size in (1, 100, 700):
        assert answer(read(content, batch_bytes=size)) == answer(read(content))
