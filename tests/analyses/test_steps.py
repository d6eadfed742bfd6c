"""Whole runs with known steps, as `steps` and `summary` see them. Times are milliseconds."""

import json
from pathlib import Path

import pytest

import opscope
from opscope.model.history import Activity, StepHistory
from opscope.model.run import ProcessRecord, RunRecord, StepTime, write_run
from tests.support.runs import host_trace
from tests.support.traces import TraceBuilder, by_name, codes

MS = 1_000_000
LOADER = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
SAVE = Activity("saving", "train.py", 7, "torch.save(state, path)", "torch.serialization.save")


@pytest.fixture
def run_of(tmp_path):
    def write(walls, *, data=None, queued=None, status=0, timed=(), threads=1, **history):
        """Steps 3 to 7 are recorded, as one operator each."""
        builder, at = TraceBuilder(), 0
        for number in range(3, 8):
            builder.step(number, at, 1000 * walls[number]).op("aten::mm", at, 1000 * walls[number])
            at += 1000 * walls[number]
        count = len(walls)
        wall, data, queued = (
            [int(t * MS) for t in c or [0] * count] for c in (walls, data, queued)
        )
        record = ProcessRecord(
            pid=1,
            threads=threads,
            traces=[builder.write(tmp_path / "window.json").name],
            steps=[StepTime(9, time * MS, "unprofiled") for time in timed],
            history=StepHistory(
                number=list(range(count)),
                count=[1] * count,
                phase=[2, 2, 2, 1, 1, 1, 1, 1, 2] + [0] * (count - 9),
                wall_ns=wall,
                cpu_ns=[10 * MS] * count,
                data_ns=data,
                gc_ns=[0] * count,
                queued_ns=queued,
                **{"is_final": status is not None, "knows_queueing": True, "cores": 2, **history},
            ),
        )
        write_run(tmp_path, RunRecord(processes=[record], exit_status=status))
        return tmp_path

    return write


def found(report):
    return {finding.code: finding for finding in report.findings}


def test_an_even_run_is_healthy_only_once_it_has_ended(run_of):
    report = opscope.summary(run_of([9000, 50] + [10] * 98))
    assert (report.totals["verdict"], report.totals["run_steps"]) == ("healthy", 100)
    assert "they took 980.00 ms" in report.lead[0]
    assert opscope.summary(run_of([10] * 12, status=None)).totals["verdict"] == "unknown"


def test_slow_steps_lead_to_the_first_of_them_that_was_recorded(run_of):
    walls = [10 + 3000 * (number in (2, 5, 7, 20)) for number in range(40)]
    folder = run_of(walls, activities=[SAVE], sampled=[(n, 0, 2990 * MS) for n in (2, 5, 7, 20)])
    report = opscope.steps(folder)
    assert report.tables["slow"].values["step"] == [2]
    assert report.tables["slow"].places[0].step == report.findings[0].place.step == 5


def test_periodic_saves_outside_the_window_lead_the_summary(run_of):
    slow = (20, 40, 60, 80)
    walls = [10 + 3000 * (number in slow) for number in range(100)]
    folder = run_of(walls, activities=[SAVE], sampled=[(n, 0, 2990 * MS) for n in slow])
    report = opscope.summary(folder)
    (finding,) = report.findings
    assert (finding.code, finding.at_stake_us, finding.line) == ("slow_steps", 12e6, 7)
    assert "One step in 20 (4 times) spent 3.00 s each saving" in finding.message
    assert "92% saving" in report.lead[0]
    steps = opscope.steps(folder)
    assert [row["step"] for row in steps.tables["steps"].rows if not row["typical"]] == [
        0,
        1,
        *slow,
    ]
    assert [steps.totals[key] for key in ("p50_us", "period", "slow_steps")] == [10_000, 20, 4]


def test_noise_on_the_same_line_does_not_dilute_one_long_stall(run_of):
    delays = dict.fromkeys((n * n for n in range(4, 30)), 8) | {500: 900}
    walls = [10 + delays.get(number, 0) for number in range(1000)]
    sampled = [(number, 0, delay * MS) for number, delay in delays.items()]
    folder = run_of(walls, activities=[Activity("other", "train.py", 3)], sampled=sampled)
    assert found(opscope.steps(folder))["slow_steps"].at_stake_us == 900_000


def test_a_window_that_drains_a_full_queue_hides_nothing(run_of):
    data = [1800 * (number >= 12 and number % 4 == 0) for number in range(48)]
    folder = run_of([50 + wait for wait in data], data=data, batches=48, prefetched=8)
    report = opscope.summary(folder)
    assert list(found(report)) == ["input_starvation"]
    assert report.totals["data_percent"] == pytest.approx(100 * 9 * 1800 / (9 * 1800 + 46 * 50))
    assert report.lead[1].endswith("give --skip-first 12.")


def test_a_run_too_short_to_empty_the_queue_is_not_judged(run_of):
    report = opscope.summary(run_of([50] * 10, batches=10, prefetched=8))
    assert report.totals["verdict"] == "unknown"


@pytest.mark.parametrize(("early", "later"), [(10, 40), (100, 10)])
def test_a_window_of_another_pace_does_not_stand_for_the_run(run_of, early, later):
    report = opscope.summary(run_of([early] * 12 + [later] * 500))
    assert report.totals["verdict"] != "healthy"
    assert report.lead[1].endswith("give --skip-first 12.")


def test_steps_that_grow_are_drift_and_not_slow_steps(run_of):
    report = opscope.steps(run_of([10 + max(number - 9, 0) / 10 for number in range(109)]))
    assert report.totals["drift_percent"] == pytest.approx(100 * (18.95 / 10.95 - 1))
    assert report.totals["slow_steps"] == 0


def test_a_busy_machines_stalls_are_not_the_scripts(run_of):
    queued = [300 * (number in (13, 14, 29, 51)) for number in range(100)]
    walls = [10 + wait for wait in queued]
    report = opscope.summary(run_of(walls, queued=queued, other_cores=1.9))
    assert report.findings == []
    assert "55% waiting for a core" in report.lead[0]
    report = opscope.summary(run_of(walls, queued=queued, other_cores=1.9, threads=2))
    assert "OMP_NUM_THREADS=1" in found(report)["too_many_threads"].advice


def test_a_host_that_lets_its_device_catch_up_has_no_slow_step(run_of):
    """The device needs 100 ms a step. The host launches one in 1 ms, and waits in every tenth."""
    walls = [991 if number % 10 == 1 else 1 for number in range(102)]
    assert opscope.steps(run_of(walls, runs_ahead=True, timed=[100])).findings == []
    walls[51] += 5000
    (finding,) = opscope.steps(run_of(walls, runs_ahead=True, timed=[100])).findings
    assert finding.at_stake_us == 5e6


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ([("aten::sort", 2000)] * 100, "operators"),
        ([("_compile.compile_inner (dynamo_timed)", 200_000)], "compiling"),
        ([(LOADER, 200_000)], "data"),
    ],
)
def test_an_odd_step_is_named_and_set_apart(tmp_path, extra, cause):
    trace = host_trace(lambda step: [("aten::mm", 990), *extra * (step == 2)]).load(tmp_path)
    report = opscope.summary(trace)
    assert [report.totals[key] for key in ("steps", "typical_steps", "step_us")] == [6, 5, 1000]
    assert list(by_name(report)) == ["aten::mm"]
    assert sum(report.tables["phases"].values["cpu_per_step_us"]) == 1000
    assert "step 3 is not typical" in report.lead[0]
    assert report.totals["verdict"] == "improvable"
    assert by_name(opscope.steps(trace), "steps", "step")[3]["cause"] == cause


def test_a_run_without_a_history_shows_the_steps_that_it_timed():
    folder = next(Path(__file__).parents[1].glob("data/stored/0.1.0/**/run.json")).parent
    (process, *_) = json.loads((folder / "run.json").read_text())["processes"]
    rows = opscope.steps(folder).tables["steps"].rows
    assert [(row["step"], row["step_us"], row["recorded"]) for row in rows] == [
        (number, time / 1000, phase == "recorded") for number, time, phase in process["steps"]
    ]
    assert {row["cpu_time_us"] for row in rows} == {None}


@pytest.mark.parametrize(
    "damage",
    [{"count": [0] * 12}, {"wall_ns": [1]}, {"sampled": [[3, 9, 1]]}, {"cpu_ns": [2**63] * 12}],
)
def test_a_damaged_history_costs_only_the_step_times(run_of, damage):
    folder = run_of([10] * 12)
    record = json.loads((folder / "run.json").read_text())
    record["processes"][0]["history"] |= damage
    (folder / "run.json").write_text(json.dumps(record))
    trace = json.loads((folder / "window.json").read_text())
    (folder / "window.json").write_text(json.dumps({"opscope": {"format": 1}, **trace}))
    report = opscope.steps(folder / "window.json")
    assert (codes(report), report.totals["run_steps"]) == (["unreadable_run_record"], 5)
