import runpy

import pytest

from tests.support.device_scripts import SCRIPTS, reported

RULES = SCRIPTS / "placement_rules.py"


def test_a_rehearsal_refuses_exactly_the_marked_lines(tmp_path):
    _, report = reported(tmp_path, "check", "--device", "cuda", command=[RULES])
    lines = enumerate(RULES.read_text().splitlines(), 1)
    assert report["totals"]["verdict"] == "failed"
    assert [fault["line"] for fault in report["tables"]["faults"]] == [
        number for number, line in lines if line.endswith("# refused")
    ]


@pytest.mark.gpu
def test_a_real_device_refuses_the_same_lines():
    def refused(expression):
        try:
            expression()
        except (RuntimeError, TypeError):
            return True
        return False

    rules = runpy.run_path(str(RULES))
    wrong = [each for each in rules["ALLOWED"] if refused(each)]
    wrong += [each for each in rules["REFUSED"] if not refused(each)]
    assert [each.__code__.co_firstlineno for each in wrong] == []
