import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given

from opscope.model.report import Report, Table
from tests.support.reports import CALLS, NAME, REMARK, TIME, awkward_text, report_of, table_of


def csv_rows(report, **options):
    return list(csv.reader(io.StringIO(report.render("csv", **options))))


def test_csv_has_raw_numbers_and_every_row():
    rows = csv_rows(report_of(["a,b", 'say "hi"', "two\nlines"], default_limit=1))
    assert rows == [
        ["name", "calls", "time_us", "bytes"],
        ["a,b", "1", "1500.0", "2048"],
        ['say "hi"', "2", "3000.0", "4096"],
        ["two\nlines", "3", "4500.0", "6144"],
    ]


def test_several_tables_share_one_rectangle():
    other = Table.from_rows("other", "", [REMARK, CALLS], [{"remark": "r", "calls": -4}])
    assert csv_rows(Report("R", tables=[table_of(["a", "b"]), other]), limit=1) == [
        ["table", "name", "calls", "time_us", "bytes", "remark"],
        ["ops", "a", "1", "1500.0", "2048", ""],
        ["other", "", "-4", "", "", "r"],
    ]


def test_a_report_of_totals_alone():
    assert csv_rows(Report("R", totals={CALLS: 3})) == [["calls"], ["3"]]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "  =1", "\t=1"])
def test_a_name_is_never_a_formula(name):
    assert csv_rows(report_of([name]))[1][0] == f"'{name}"


@given(awkward_text)
def test_any_name_keeps_csv_rectangular_and_inert(name):
    (_, row) = csv_rows(report_of([name]))
    assert row[1:] == ["1", "1500.0", "2048"]
    assert row[0].replace("\n", "").replace("\t", "").isprintable()


@given(awkward_text)
def test_json_holds_whole_names_in_printable_ascii(name):
    report = report_of([name, "\ud800"])
    text = report.render("json")
    assert json.loads(text) == report.to_dict()
    assert text.isascii()
    assert text.replace("\n", "").isprintable()


def test_json_is_strict():
    rows = [{"name": "a", "calls": np.int64(3), "time_us": float("nan")}]
    table = Table.from_rows("t", "T", [NAME, CALLS, TIME], rows)
    text = Report("R", totals={TIME: np.float32("inf")}, tables=[table]).render("json")
    parsed = json.loads(text, parse_constant=pytest.fail)
    assert parsed["totals"] == {"time_us": None}
    assert parsed["tables"]["t"] == [{"name": "a", "calls": 3, "time_us": None}]
