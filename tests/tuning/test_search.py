"""The search, on a simulated script whose true times are known."""

import platform
import shlex

import numpy as np
import pytest

from opscope.cli.tune_report import tune_report
from opscope.model.errors import OpscopeError
from opscope.tuning import search as searching
from opscope.tuning.runs import Timing, TrialFailedError
from opscope.tuning.search import Search
from opscope.tuning.trials import Trial
from tests.tuning.support import numbers, profile

SEVEN = ["channels_last", "fused_optimizer", "foreach_optimizer", "bfloat16", "compile"]
SEVEN += ["threads=3", "workers=1"]


class Simulated:
    """Each run takes five seconds of a clock of its own, and has a level of noise of its own."""

    late_failure = length = None

    def __init__(self, ratios=None, *, noise=0.01, seed=0, wrong=(), on_run=None):
        self.ratios, self.noise, self.wrong = ratios or {}, noise, wrong
        self.on_run = on_run or (lambda changes: None)
        self.random = np.random.default_rng(seed)
        self.now, self.runs = 0.0, []

    def monotonic(self):
        return self.now

    def profile(self, seconds):
        return profile(), 5.0

    def time(self, profile, changes, seconds):
        self.now += 5
        self.runs.append(changes)
        self.limit = seconds
        self.on_run(changes)
        true = 1e7 * np.prod([self.ratios.get(change, 1.0) for change in changes])
        steps = true * np.exp(self.noise * (self.random.normal() + self.random.normal(size=10)))
        return Timing(steps, steps, 1, 2e9 * ("compile" in changes), 5.0)

    def numbers(self, changes, seconds):
        self.now += 5
        return numbers(gradients=2.0 if set(changes) & set(self.wrong) else 1.0)


@pytest.fixture
def tune(monkeypatch):
    def tune(script, budget=3600, only=SEVEN, **options):
        monkeypatch.setattr(searching, "time", script)
        search = Search(script, budget, lambda _: None)
        search.run(only, **{"full_precision": False, **options})
        report = tune_report(search, ["train.py"]).to_dict()
        rows = {row["change"]: row for row in report["tables"]["trials"]}
        return report["totals"], rows, [warning["code"] for warning in report["warnings"]]

    return tune


def crash():
    return TrialFailedError(Trial(1, False, 1.0, "RuntimeError: no view"), 0)


def test_winners_are_combined_and_their_shares_add_up(tune):
    script = Simulated({"channels_last": 0.5, "compile": 0.25, "threads=3": 2.0})
    totals, rows, warnings = tune(script)
    assert totals["changes"] == ["channels_last", "compile"]
    assert (totals["verdict"], totals["confirmed"], warnings) == ("faster", True, [])
    assert totals["ratio_low"] < 0.125 < totals["ratio_high"]
    assert rows["compile"]["share_percent"] == pytest.approx(200 / 3, abs=2)
    assert rows["compile"]["on_top_of"] == ["channels_last"]
    assert rows["threads=3"]["detail"] == "It showed no gain in 1 run"
    # Two seconds of compiling, repaid at 3.75 ms a step.
    assert totals["break_even_steps"] == pytest.approx(533, rel=0.05)
    tuned = tuple(totals["changes"])
    assert script.runs[-6:] == [(), tuned, tuned, (), (), tuned]


@pytest.mark.parametrize("noise", [0.03, 0.2])
def test_noise_alone_is_almost_never_proposed(tune, noise):
    proposals = [tune(Simulated(noise=noise, seed=seed))[0]["changes"] for seed in range(40)]
    assert sum(map(bool, proposals)) <= 1


def test_a_change_that_does_nothing_is_not_called_slower_for_an_unlucky_run(tune):
    searches = [tune(Simulated(noise=0.05, seed=seed))[1] for seed in range(5)]
    unlucky = [row for rows in searches for row in rows.values() if (row["ratio_low"] or 0) > 1]
    assert unlucky
    assert all(row["detail"].startswith("It showed no gain in") for row in unlucky)


def test_a_gain_that_fresh_runs_do_not_show_is_withdrawn(tune):
    script = Simulated({"channels_last": 0.5})
    script.numbers = lambda *_: script.ratios.clear() or numbers()
    totals, rows, _ = tune(script, only=["channels_last"])
    assert (totals["changes"], totals["ratio"], totals["verdict"]) == ([], 1.0, "inconclusive")
    assert rows["channels_last"]["outcome"] == "no_gain"


def test_the_better_of_two_rivals_takes_the_place(tune):
    totals, rows, _ = tune(Simulated({"fused_optimizer": 0.8, "foreach_optimizer": 0.5}))
    assert totals["changes"] == ["foreach_optimizer"]
    assert rows["fused_optimizer"]["outcome"] == "no_gain"


def test_a_faster_change_with_other_numbers_is_rejected(tune):
    totals, rows, _ = tune(Simulated({"bfloat16": 0.3, "compile": 0.8}, wrong=["bfloat16"]))
    assert totals["changes"] == ["compile"]
    assert (rows["bfloat16"]["outcome"], rows["bfloat16"]["numerics"]) == ("rejected", "different")


def test_full_precision_never_runs_a_lower_one(tune):
    script = Simulated({"bfloat16": 0.3})
    assert tune(script, full_precision=True)[1]["bfloat16"]["outcome"] == "skipped"
    assert not any("bfloat16" in run for run in script.runs)


@pytest.mark.parametrize("seed", range(5))
def test_small_gains_in_doubt_leave_time_for_a_large_one_and_then_get_their_turn(tune, seed):
    ratios = {"channels_last": 0.92, "bfloat16": 0.93, "compile": 0.6}
    assert "compile" in tune(Simulated(ratios, noise=0.04, seed=seed), 120)[0]["changes"]
    _, rows, warnings = tune(Simulated(ratios, noise=0.04, seed=seed), 300)
    assert ("no time" in str(rows), warnings) == (False, [])


def test_a_change_that_gave_way_is_tried_again_while_there_is_time(tune):
    assert "no time" not in str(tune(Simulated({}, noise=0.15, seed=16), 200)[1])


@pytest.mark.parametrize("budget", [20, 60, 100])
def test_a_search_that_ran_out_of_time_gives_the_command_that_finishes_it(
    monkeypatch, tune, budget
):
    ratios = {"bfloat16": 0.5, "compile": 0.5}
    script, said = Simulated(ratios), []
    monkeypatch.setattr(searching, "time", script)
    search = Search(script, budget, said.append)
    search.run(SEVEN, full_precision=False)
    assert "may be too short" in said[2]
    note = tune_report(search, ["my train.py", ".."], ["--step-every", "2"]).notes[-1]
    assert not note.endswith(".")  # Or it would be wrapped as prose.
    _, _, _, only, _, seconds, *rest = shlex.split(note.partition(": ")[2])
    assert rest == ["--step-every", "2", "my train.py", ".."]
    totals, _, warnings = tune(Simulated(ratios), int(seconds), only.split(","))
    assert (totals["changes"], warnings) == (["bfloat16", "compile"], [])


@pytest.mark.parametrize("budget", [20, 60, 100])
def test_the_budget_is_kept(tune, budget):
    script = Simulated({"bfloat16": 0.5, "channels_last": 0.5})
    totals, rows, warnings = tune(script, budget)
    assert script.now <= budget
    assert warnings == ["out_of_budget"]
    assert rows["compile"]["outcome"] == "skipped"
    assert totals["verdict"] == ("faster" if budget > 20 else "inconclusive")


@pytest.mark.parametrize(
    ("error", "warning"), [(KeyboardInterrupt(), "interrupted"), (crash(), "script_failed")]
)
def test_what_was_found_is_reported_however_the_search_ends(tune, error, warning):
    def on_run(changes):
        if changes == () and any("compile" in run for run in script.runs):
            raise error

    script = Simulated({"channels_last": 0.5}, on_run=on_run)
    totals, _, warnings = tune(script)
    assert (totals["changes"], totals["confirmed"], warnings) == (
        ["channels_last"],
        False,
        [warning],
    )


def test_a_script_that_fails_as_it_is_is_an_error(tune):
    def on_run(changes):
        raise crash()

    with pytest.raises(OpscopeError, match=r"fails with no change made.*no view"):
        tune(Simulated(on_run=on_run))


def test_a_change_that_hangs_is_one_failed_row(tune):
    def on_run(changes):
        if "bfloat16" in changes:
            script.now += script.limit
            raise TrialFailedError(Trial(None, True, script.limit, ""), 0)

    script = Simulated({"channels_last": 0.5}, on_run=on_run)
    totals, rows, _ = tune(script, budget=600)
    assert (totals["changes"], totals["confirmed"]) == (["channels_last"], True)
    assert rows["bfloat16"]["outcome"] == "failed"
    assert rows["bfloat16"]["detail"] == "It was stopped after 40 s"


def test_a_stall_near_the_end_of_the_budget_does_not_undo_a_gain(tune):
    def on_run(changes):
        if changes and script.runs.count(changes) == 4:
            script.now += script.limit
            raise TrialFailedError(Trial(None, True, script.limit, ""), 0)

    script = Simulated({"channels_last": 0.5}, on_run=on_run)
    totals, _, warnings = tune(script, budget=600, only=["channels_last"])
    assert (totals["changes"], warnings) == (["channels_last"], ["out_of_budget"])


def test_a_change_that_hangs_in_a_later_run_leaves_time_for_the_others(tune):
    def on_run(changes):
        if script.runs.count(("bfloat16",)) == 2 and "bfloat16" in changes:
            script.now += script.limit
            raise TrialFailedError(Trial(None, True, script.limit, ""), 0)

    script = Simulated({"bfloat16": 0.96, "channels_last": 0.5}, on_run=on_run)
    totals, rows, _ = tune(script, budget=600, only=["bfloat16", "channels_last"])
    assert (totals["changes"], rows["bfloat16"]["outcome"]) == (["channels_last"], "failed")


@pytest.mark.parametrize(("timed_out", "verdict"), [(True, "inconclusive"), (False, "unchanged")])
def test_a_trial_that_was_stopped_does_not_show_that_there_is_no_gain(tune, timed_out, verdict):
    def on_run(changes):
        if changes:
            raise TrialFailedError(Trial(1, timed_out, 1.0, ""), 0)

    assert tune(Simulated(on_run=on_run), only=["channels_last"])[0]["verdict"] == verdict


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_gain_that_page_faults_hide_is_found(tune):
    def on_run(changes):
        script.ratios["channels_last"] = 0.6 if "allocator" in changes else 1.02

    script = Simulated({"allocator": 0.75}, on_run=on_run)
    script.profile = lambda _: (profile(page_faults_per_step=3000), 5.0)
    totals, _, _ = tune(script, only=["channels_last", "allocator"])
    assert totals["changes"] == ["allocator", "channels_last"]
