import pytest

import opscope


def near(value):
    return pytest.approx(value, abs=15)


def path(trace):
    return {row["name"]: row["path_us"] for row in opscope.critical_path(trace).tables["path"].rows}


def predicted(trace, **question):
    return opscope.critical_path(trace, **question).totals["predicted_us"]
