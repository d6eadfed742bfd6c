"""What released versions wrote must open for ever. Add to ``data/stored``; never change it."""

import json
from pathlib import Path

import pytest

import opscope

STORED = Path(__file__).parent / "data" / "stored"
VERSIONS = sorted(path.name for path in STORED.iterdir())


@pytest.mark.parametrize("version", VERSIONS)
def test_a_run_folder_opens_whole(version):
    trace = opscope.load(STORED / version / "run")
    record = json.loads((STORED / version / "run" / "run.json").read_text())["processes"][0]
    assert trace.warnings == []
    assert len(trace.process.steps) == len(record["steps"]) > 8
    assert len(trace.process.redirects) == len(record["redirects"]) == 2
    answers = json.loads((STORED / version / "answers.json").read_text())
    for command, tables in answers.items():
        report = getattr(opscope, command)(trace)
        assert report.warnings == [], command
        for name, expected in tables.items():
            rows = [{key: row[key] for key in expected[0]} for row in report.tables[name].rows]
            assert sorted(rows, key=str) == sorted(expected, key=str), (command, name)
    assert opscope.summary(trace).totals["unprofiled_step_us"] > 0


@pytest.mark.parametrize("version", VERSIONS)
def test_a_benchmark_result_opens_whole(version):
    path = STORED / version / "matmul.json"
    stored = json.loads(path.read_text())["tables"]["results"]
    compared = opscope.diff(path, path).tables["results"].rows
    assert sorted(row["name"] for row in compared) == sorted(row["name"] for row in stored)
    assert {row["ratio"] for row in compared} == {1}
    flops = opscope.flops(opscope.load(STORED / version / "run"), peaks=[path])
    assert any(row["peak_flops_per_second"] for row in flops.tables["flops"].rows)
