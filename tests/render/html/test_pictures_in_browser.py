"""The analyses' own pictures and words, as a reader meets them."""

import re
from dataclasses import replace

import pytest

import opscope
from opscope.cli.tune_report import tune_report
from opscope.model.report import Chart, Column, Report, Table
from opscope.tuning import search
from tests.analyses.test_compiled import TWO_BREAKS, builder, two_breaks
from tests.support.browser import expect, go_to, ready
from tests.support.pages import page_of, training
from tests.support.reports import table_of
from tests.support.snapshots import MIB, SnapshotBuilder
from tests.support.traces import TraceBuilder
from tests.tuning.test_fit_search import fit, script
from tests.tuning.test_search import Simulated


def test_a_brief_peak_is_drawn_briefly_marked_and_leads_to_its_operator(show, tmp_path):
    built = TraceBuilder().op("aten::spike", 19_990, 50)
    for number in range(5000):
        # The records crowd before the peak, and are few after it.
        at = number if number < 4990 else 5000 * (number - 4985)
        built.memory(at + 0.1, 64, address=64).memory(at + 0.5, -64, address=64)
    built.memory(20_000, 1 << 20, address=4096).memory(20_023, -(1 << 20), address=4096)
    tab = show(opscope.report(built.load(tmp_path)))
    section = go_to(tab, "memory")
    expect(section.locator(".annotation")).to_have_text("Peak 1.00 MiB")
    expect(section.locator(".totals div").first).to_have_text("Peak1.00 MiB")
    times, levels = section.locator(".plot").evaluate("plot => [plot.data[0].x, plot.data[0].y]")
    peak = levels.index(max(levels))
    assert times[peak + 1] - times[peak] == pytest.approx(0.023)
    for table in ("kinds", "peaks"):
        go_to(tab, "memory").locator(f"[data-name={table}] .locate").first.click()
        expect(tab.locator("#timeline .selection > .name")).to_have_text("aten::spike")
        tab.keyboard.press("Escape")


def test_the_straggler_is_marked(show, tmp_path):
    for rank in range(3):
        built = TraceBuilder(distributedInfo={"backend": "nccl", "rank": rank, "world_size": 3})
        for at in range(0, 6000, 1000):
            arrival = 720 if rank == 1 else 320
            built.step(at // 1000, at, 1000).op("nccl:all_reduce", at + 300, 50)
            built.kernel("ncclKernel_AllReduce", at + arrival, 900 - arrival, launched=at + 310)
        built.write(tmp_path / f"rank{rank}.json")
    tab = show(opscope.ranks(tmp_path))
    expect(tab.locator(".heat .ytick text")).to_have_text(["0", "straggler: 1", "2"])
    expect(tab.locator(".heat .shapelayer path")).to_have_count(1)


def test_a_comparison_has_no_raw_key_and_explains_a_negative_part(show, tmp_path):
    paths = []
    for calls in (4, 2):
        built = TraceBuilder()
        for step in range(5):
            at = step * calls * 100
            built.step(step, at, calls * 100).op("aten::tanh", at, calls * 90, tid=7)
            for call in range(calls):
                built.op("aten::mm", at + 100 * call, 90)
        paths.append(built.write(tmp_path / f"{calls}.json"))
    tab = show(opscope.diff(*paths))
    # A warning ends with its code, by which the manual lists it.
    text = " ".join(tab.locator(".totals, .card").all_inner_texts())
    assert "fewer calls" in text
    assert "left of zero is faster" in text
    assert not re.findall(r"\b[a-z]+_[a-z_]+\b", text.replace(str(tmp_path), ""))
    overlap = tab.locator("[data-name=parts] tr", has_text="overlap").locator("td")
    expect(overlap.nth(1)).to_have_text("-360.00 us")
    expect(overlap.last).to_contain_text("twice")


def test_on_a_phone_the_text_of_a_fall_covers_no_name(show):
    table = table_of(["aten::_flash_attention_forward", "aten::addmm"])
    table = replace(table, values={**table.values, "time_us": [76.0, -23.0]})
    tab = show(Report("", charts=[Chart("bars", "Changes", table, "name", ["time_us"])]), 390)
    fall = tab.locator(".plot").get_by_text("-23.00 us").bounding_box()
    name = tab.locator(".ytick text").last.bounding_box()
    assert name["x"] + name["width"] < fall["x"] < 390 - fall["width"]


def test_lines_have_a_forward_column_and_the_optimizer_is_not_in_it(show, tmp_path):
    built = training(1).op("autograd::engine::evaluate_function: MmBackward0", 800, 20)
    built.label("Optimizer.step#SGD.step", 850, 100).op("aten::add_", 860, 80)
    tab = show(page_of(built.load(tmp_path), "lines", "modules"))
    expect(ready(tab, "lines").locator("th", has_text="Fwd CPU")).to_have_count(1)
    table = go_to(tab, "modules").locator("[data-name=modules]")
    cells = table.locator("tr", has_text="[optimizer]").locator("td").all_text_contents()
    row = dict(zip(table.locator("th").all_text_contents(), cells, strict=True))
    assert (row["Fwd CPU"], row["Other CPU"]) == ("-", "100.00 us")


def test_the_critical_path_is_drawn_on_the_timeline(show, tmp_path):
    tab = show(page_of(training().load(tmp_path), "timeline"))
    timeline = ready(tab, "timeline")
    box = timeline.locator("canvas").bounding_box()
    tab.mouse.move(box["x"] + 1, box["y"] + 50)
    tab.mouse.down()
    tab.mouse.move(box["x"] + box["width"] + 5, box["y"] + 50, steps=2)
    tab.mouse.up()
    expect(timeline.locator(".selection")).to_contain_text("Critical path: 2.00 ms")


def test_graph_breaks_are_drawn_costliest_first(show, tmp_path):
    tab = show(opscope.compiled(two_breaks(builder(*TWO_BREAKS)).load(tmp_path)))
    expect(tab.locator(".ytick text")).to_have_text(["model.py:5", "model.py:3"])
    expect(tab.locator(".bartext")).to_have_text(["300.00 us", "80.00 us", "800.00 us", "20.00 us"])


def test_a_graph_break_leads_to_its_compiled_code(show, tmp_path):
    trace = two_breaks(builder(*TWO_BREAKS)).load(tmp_path)
    tab = show(page_of(trace, "compiled", "timeline"))
    for link in (".finding a[href='#timeline']", "[data-name=breaks] .locate"):
        go_to(tab, "compiled").locator(link).first.click()
        expect(tab.locator("#timeline .selection > .name")).to_contain_text("Region: 1/0")
        tab.keyboard.press("Escape")


def test_each_tuning_trial_is_drawn_from_no_change_with_its_interval(show, monkeypatch):
    script = Simulated({"channels_last": 0.5, "threads=3": 2.0})
    monkeypatch.setattr(search, "time", script)
    trials = search.Search(script, 3600, lambda _: None)
    trials.run(["channels_last", "threads=3"], full_precision=False)
    tab = show(tune_report(trials, ["train.py"]))
    expect(tab.locator(".ytick text")).to_have_text(["channels_last", "threads=3"])
    expect(tab.locator(".xerror")).to_have_count(2)
    ends = tab.locator(".plot").evaluate("plot => plot.data.map((bar) => bar.base + bar.x[0])")
    assert ends == pytest.approx([0.5, 2.0], rel=0.1)


@pytest.mark.parametrize("largest", [16, 9000])
def test_the_largest_that_fits_is_marked_whether_or_not_it_was_run(show, largest):
    tab = show(fit(script(lambda n: [n * MIB]), (100 + largest) * MIB))
    expect(tab.locator(".annotation", has_text="Largest")).to_be_visible()
    marks = tab.locator(".plot").evaluate("plot => plot.layout.annotations")
    assert [mark["x"] for mark in marks if mark["text"] == "Largest"] == [largest]


def test_a_snapshot_is_drawn_with_its_peak(show, tmp_path):
    built = SnapshotBuilder()
    start = built.segment(8 * MIB)
    built.alloc(MIB, at=start)
    built.free(built.alloc(4 * MIB, at=start + MIB))
    tab = show(opscope.report(built.write(tmp_path / "snapshot.pickle")))
    expect(tab.locator(".annotation")).to_have_text("Peak 5.00 MiB")
    highest = tab.locator(".plot").evaluate("plot => plot.data.map(({ y }) => Math.max(...y))")
    assert highest == [5, 8]


def test_a_mark_just_below_another_curve_does_not_cover_the_legend(show):
    columns = [Column(key, key, "") for key in ("at_us", "used_us", "reserved_us")]
    levels = [(0, 48), (5, 66), (10, 60)]
    rows = [{"at_us": at, "used_us": used, "reserved_us": 68} for at, used in levels]
    table = Table.from_rows("levels", "Levels", columns, rows)
    chart = Chart("levels", "", table, "at_us", ["used_us", "reserved_us"], marks={5: "Peak"})
    tab = show(Report("", charts=[chart]), 390)
    mark = tab.locator(".annotation-text").bounding_box()
    name = tab.locator(".legendtext").first.bounding_box()
    assert name["y"] + name["height"] <= mark["y"]
