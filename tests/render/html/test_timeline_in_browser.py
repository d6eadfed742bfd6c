import re

import pytest

from opscope.analyses.page.timeline import timeline
from opscope.model.page import Page, Section
from tests.support.browser import expect, go_to, ready
from tests.support.pages import GEMM, page_of, training
from tests.support.reports import HOSTILE_NAMES
from tests.support.traces import TraceBuilder

# The middle of the first row, below the axis and a heading, and that of the next track's.
STREAM_Y, GAPS_Y = 50, 91


class Timeline:
    """The timeline of a tab, which starts out showing ``span`` microseconds from 0."""

    def __init__(self, tab, span=2000):
        self.tab, self.span = tab, span
        self.section = ready(tab, "timeline")
        for part in ("range", "matches", "selection", "tooltip", "viewport"):
            setattr(self, part, self.section.locator(f".{part}"))
        self.selected = self.selection.locator("> .name")
        self.canvas = self.section.locator("canvas")
        self.search = self.section.get_by_role("searchbox")
        expect(self.range).not_to_be_empty()

    def at(self, us, y=STREAM_Y):
        box = self.canvas.bounding_box()
        return box["x"] + box["width"] * us / self.span, box["y"] + y

    def drag(self, start, end):
        self.tab.mouse.move(*self.at(start))
        self.tab.mouse.down()
        self.tab.mouse.move(*self.at(end), steps=3)
        self.tab.mouse.up()

    def pixels(self, us, y, width=1, height=1):
        """Red, green, blue and opacity, once what is pending has been painted."""
        script = """async (canvas, [share, ...rest]) => {
            for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
            const image = canvas.getContext("2d").getImageData(canvas.width * share, ...rest);
            return [...image.data];
        }"""
        return self.canvas.evaluate(script, [us / self.span, y, width, height])

    def tally(self, title):
        rows = self.selection.get_by_role("table", name=title).locator("tbody tr").all()
        cells = [row.locator("td").all_text_contents() for row in rows]
        return {name: figures for name, *figures in cells}


def alone(trace, **options):
    return Page("t", [Section("timeline", "Timeline", boxes=[timeline(trace, **options)])])


@pytest.fixture
def trace(tmp_path):
    return training().load(tmp_path)


def test_pointer_hovers_zooms_and_pans(show, trace):
    view = Timeline(show(alone(trace)))
    assert [view.pixels(us, STREAM_Y - 7)[3] for us in (100, 300, 500)] == [0, 255, 0]
    view.tab.mouse.move(*view.at(750))
    expect(view.tooltip).to_contain_text("relu100.00 us · at 0.700 ms")
    view.tab.mouse.wheel(0, -231)
    expect(view.range).to_have_text("1.00 ms of 2.00 ms")
    view.tab.keyboard.down("Shift")
    view.drag(750, 1350)
    view.tab.mouse.move(*view.at(1360))
    expect(view.tooltip).to_contain_text("relu")


def test_keys_work_without_a_click_on_the_canvas(show, tmp_path):
    trace = training(1).op(HOSTILE_NAMES[0], 800, 50).load(tmp_path)
    view = Timeline(show(alone(trace)))
    view.tab.keyboard.press("w")
    expect(view.range).to_have_text("625.00 us of 1.00 ms")
    view.search.fill("aten::")
    expect(view.matches).to_have_text("3 matches")
    view.search.press("Enter")
    expect(view.selected).to_have_text("aten::linear")
    expect(view.range).to_have_text("450.00 us of 1.00 ms")
    view.search.press("Escape")
    for key, name in [
        ("ArrowDown", "aten::mm"),
        ("ArrowUp", "aten::linear"),
        ("ArrowRight", "aten::relu"),
        ("ArrowRight", HOSTILE_NAMES[0]),
        ("ArrowRight", HOSTILE_NAMES[0]),
    ]:
        view.tab.keyboard.press(key)
        expect(view.selected).to_have_text(name)


def test_two_fingers_zoom(show, trace):
    view = Timeline(show(alone(trace), 390, has_touch=True))
    session = view.tab.context.new_cdp_session(view.tab)
    for kind, times in (("Start", (800, 1200)), ("Move", (600, 1400)), ("End", ())):
        points = [dict(zip("xy", view.at(us), strict=True)) for us in times]
        session.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
    expect(view.range).to_have_text("1.00 ms of 2.00 ms")


def test_a_dragged_range_gives_its_length_and_totals(show, trace):
    view = Timeline(show(alone(trace)))
    view.drag(250, 1250)
    expect(view.selected).to_have_text("1.00 ms selected")
    # Two calls of each are cut by the ends: 50 and 150 of aten::mm, 100 and 200 of aten::linear.
    operators, kernels = view.tally("Operators"), view.tally("Kernels")
    assert operators["aten::mm"] == ["2", "199.00 us", "200.00 us"]
    assert operators["aten::linear"] == ["2", "99.00 us", "300.00 us"]
    assert list(kernels.values()) == [["2", "150.00 us"], ["1", "100.00 us"], ["1", "50.00 us"]]
    expect(view.selection).to_contain_text("Device idle: 700.00 us")


def test_self_time_on_a_narrowed_page_leaves_out_callees_that_do_not_match(show, tmp_path):
    built = TraceBuilder().op("aten::linear", 0, 1000).op("aten::mm", 100, 700)
    view = Timeline(show(alone(built.load(tmp_path).narrow(name="linear"))), 1000)
    view.drag(0.5, 1005)
    [(name, (calls, self_time, _))] = view.tally("Operators").items()
    assert (name, calls) == ("aten::linear", "1")
    assert float(self_time.removesuffix(" us")) == pytest.approx(300, abs=2)


def test_a_kernel_leads_to_its_launch_operator_shapes_module_and_line(show, trace):
    tab = show(page_of(trace, "timeline", "modules", "lines"))
    view = Timeline(tab)
    view.search.fill("AddFunctor")
    view.search.press("Enter")
    expect(view.selected).to_have_text(GEMM)
    expect(view.selection).to_contain_text("shapes 141x2048, 2048x64")
    expect(view.selection).to_contain_text("Launched by cudaLaunchKernel in aten::mm in aten::lin")
    for link, section, cell in (("fc", "modules", "fc"), ("slow_step.py:8", "lines", "8")):
        view.selection.get_by_role("link", name=link).click()
        expect(ready(tab, section).locator(".marked").get_by_text(cell, exact=True)).to_be_visible()
        tab.go_back()
    view.selection.get_by_role("button", name="cudaLaunchKernel").click()
    expect(view.selected).to_have_text("cudaLaunchKernel")


@pytest.mark.parametrize("name", ["aten::linear", "Net", "cudaGraphLaunch"])
def test_what_lies_around_launches_leads_to_all_their_kernels(show, tmp_path, name):
    built = training(1).runtime("cudaGraphLaunch", 850, 5, args={"correlation": 1})
    for at in (860, 880):
        built.kernel("replayed", at, 10, args={"correlation": 1})
    view = Timeline(show(alone(built.load(tmp_path))))
    view.search.fill(name)
    view.search.press("Enter")
    expect(view.selection).to_contain_text(f"Launched: {20 if 'Graph' in name else 200}.00 us")
    view.selection.get_by_role("button", name="Show 2 kernels").click()
    expect(view.matches).to_have_text("2 matches")


def test_a_gap_is_marked_and_explained(show, trace):
    view = Timeline(show(alone(trace)))
    view.tab.mouse.click(*view.at(550, GAPS_Y))
    expect(view.selected).to_have_text("idle: python")
    expect(view.selection).to_contain_text("300.00 us · at 0.400 ms · The device mostly waits")
    expect(view.selection).to_contain_text("Ended by relu")
    assert view.tally("Device idle")["python"] == ["250.00 us"]


def test_rows_lead_to_their_places(show, trace):
    tab = show(page_of(trace, "ops", "kernels", "modules", "lines", "idle", "timeline"))
    for section, table, text, matches in [
        ("ops", "ops", "aten::relu", "1 of 2 matches"),
        ("ops", "ops", "ProfilerStep*", "1 of 2 matches"),
        ("ops", "shapes", "141x2048", "1 of 2 matches"),
        ("kernels", "kernels", "bias", "1 of 2 matches"),
        # In each step two operators, two launches and two kernels.
        ("modules", "modules", "Net", "1 of 12 matches"),
        ("lines", "lines", "80", " of 6 matches"),
        ("idle", "causes", "python", " matches"),
        ("idle", "longest_gaps", "0.800 ms", ""),
    ]:
        rows = go_to(tab, section).locator(f"[data-name={table}] tbody tr")
        row = rows.filter(has=tab.locator("td").get_by_text(text, exact=text == "80")).first
        row.get_by_role("link", name="Show on the timeline").click()
        view = Timeline(tab)
        expect(view.matches).to_contain_text(matches)
    expect(view.selection).to_contain_text("400.00 us · at 0.800 ms")
    expect(view.range).to_have_text("600.00 us of 2.00 ms")


def test_a_device_leads_to_its_own_gaps_and_a_what_if_to_what_it_shortens(show, tmp_path):
    built = training()
    for at in (500, 900):
        built.kernel("other", at, 10, launched=at - 5, device=1)
    built.label("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 1850, 120)
    tab = show(page_of(built.load(tmp_path), "idle", "critical-path", "timeline"))
    for section, table, words, selected, matches in [
        ("idle", "devices", "cuda:0", "400.00 us · at 0.800 ms", " of 3 matches"),
        ("idle", "devices", "cuda:1", "390.00 us · at 0.510 ms", "1 of 1 match"),
        ("idle", "causes", re.compile("cuda:1.*python"), "python", " of 2 matches"),
        ("critical-path", "changes", "data-ready", "120.00 us · at 1.850 ms", "1 of 1 match"),
    ]:
        row = go_to(tab, section).locator(f"[data-name={table}] tbody tr", has_text=words)
        row.get_by_role("link", name="Show on the timeline").click()
        view = Timeline(tab)
        expect(view.selection).to_contain_text(selected)
        expect(view.matches).to_contain_text(matches)


def test_search_finds_what_tables_show_and_leaves_callers_readable(show, trace):
    view = Timeline(show(alone(trace)))
    for query, count in [
        ("141x2048", 4),
        ("slow_step.py:80", 6),
        ("slow_step.py:8", 12),
        ("elementwise<AddFunctor> [float]", 2),
        ("aten::mm 141x2048", 2),
        ("absent", 0),
    ]:
        view.search.fill(query)
        expect(view.matches).to_have_text(f"{count} matches")
    label = view.pixels(700, STREAM_Y - 7, 40, 14)
    assert any(label[at] < 60 and label[at + 3] > 200 for at in range(0, len(label), 4))


def test_a_thinned_timeline_counts_every_call_and_shows_no_false_idling(show, tmp_path):
    built = TraceBuilder()
    for number in range(2000):
        built.op("rare" if number % 100 == 7 else "common", 10 * number, 9 - (number % 100 == 7))
    view = Timeline(show(alone(built.load(tmp_path), most_boxes=100)), 20_000)
    expect(view.section.locator(".notice")).to_contain_text("give --from and --to")
    opacities = view.pixels(0, STREAM_Y - 7, 1000)[3::4]
    assert sum(opacity > 128 for opacity in opacities) > 850
    for query, count in (("common", "1,980"), ("rare", "20")):
        view.search.fill(query)
        expect(view.matches).to_have_text(f"{count} matches, 1 drawn singly")
    view.search.press("Enter")
    expect(view.selected).to_have_text("rare")


@pytest.mark.parametrize("narrowing", [{"steps": [8]}, {"start_us": 8000, "end_us": 9000}])
def test_a_narrowed_page_opens_on_its_events(show, tmp_path, narrowing):
    view = Timeline(show(alone(training(10).load(tmp_path).narrow(**narrowing))), 1000)
    expect(view.range).to_have_text("1.00 ms of 1.00 ms")
    view.tab.mouse.move(*view.at(750))
    expect(view.tooltip).to_contain_text("at 8.700 ms")


def test_scrolling_a_deep_track_keeps_its_heading_and_the_stream(show, tmp_path):
    built = TraceBuilder().kernel("gemm", 0, 2000)
    for depth in range(80):
        built.op(f"level{depth}", depth, 2000 - 2 * depth)
    view = Timeline(show(alone(built.load(tmp_path))))
    top = view.pixels(0, 22, 200, 58)
    view.viewport.evaluate("v => { v.scrollTop = 500 }")
    scrolled = view.pixels(0, 22, 200, 58)
    # One line of pixels marks where the fixed part ends.
    assert sum(a != b for a, b in zip(top, scrolled, strict=True)) <= 4 * 200
    assert view.pixels(0, 100, 200, 18) != [0] * 4 * 200 * 18


def test_the_flame_graph_zooms_totals_a_search_and_leads_to_the_timeline(show, trace):
    tab = show(page_of(trace, "flame", "timeline"))
    flame = ready(tab, "flame")
    shown = flame.locator(".range")
    expect(shown).to_have_text("600.00 us of 600.00 us")
    flame.get_by_role("combobox").select_option("CPU time")
    expect(shown).to_have_text("2.00 ms of 2.00 ms")
    flame.get_by_role("searchbox").fill("aten::")
    expect(flame.locator(".matches")).to_have_text("3 matches · 700.00 us, 35.0% of the whole")
    flame.locator("canvas").click(position={"x": 20, "y": 66})
    expect(shown).to_have_text("600.00 us of 2.00 ms")
    expect(flame.locator(".selection")).to_contain_text("2 calls · self 198.00 us")
    flame.get_by_role("link", name="Show on the timeline").click()
    expect(Timeline(tab).selected).to_have_text("aten::linear")
    tab.go_back()
    expect(flame).to_be_visible()
    tab.keyboard.press("Escape")
    expect(shown).to_have_text("2.00 ms of 2.00 ms")
