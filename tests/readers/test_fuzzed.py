from tests.support.fuzz import try_seed
from tests.support.samples import read
from tests.support.traces import codes


def test_mutated_traces_give_a_sound_report_or_a_clear_error():
    opened = [try_seed(seed) for seed in range(300)]
    assert 0 < opened.count(False) < opened.count(True)


def test_a_list_that_a_brace_closes_does_not_loop():
    event = '{"ph": "X", "name": "a", "ts": 1, "dur": 1, "args": {"dims": %s}}'
    sound, damaged = event % "[1]", event % '[[128,  Id": 0'
    trace = read(f"[{sound}, {damaged}, {sound}, {sound}]")
    assert (len(trace.host), codes(trace)) == (3, ["unreadable_events"])
