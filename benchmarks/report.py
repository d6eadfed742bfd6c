"""The HTML page of a million-event trace: time to write, size, and time until it is usable."""

import statistics
import time
from pathlib import Path

from benchmarks.processes import OPSCOPE, race
from benchmarks.results import show
from benchmarks.workloads import FOLDER, million_event_trace
from tests.support.browser import chromium, find_chromium, opened

ROUNDS = 3


def seconds_until_usable(browser, page: Path) -> tuple[float, float]:
    """From opening until the summary's charts are drawn, and then until the timeline is."""
    with opened(browser, page) as tab:
        tab.wait_for_selector("#summary .plot .barlayer .point")
        summary = tab.evaluate("performance.now()") / 1000
        started = time.perf_counter()
        tab.click("nav a[href='#timeline']")
        tab.wait_for_selector("#timeline .range:not(:empty)")
        return summary, time.perf_counter() - started


def main() -> None:
    trace, page = million_event_trace(), FOLDER / "million.html"
    print("The HTML report of a million events")
    commands = {
        "ops": [*OPSCOPE, "ops", trace, "--no-cache"],
        "report": [*OPSCOPE, "report", trace, "--no-cache", "-o", page],
    }
    costs = race(commands, ROUNDS)
    show("opscope ops", costs["ops"].seconds, " s")
    show("opscope report", costs["report"].seconds, " s")
    show("report's time over ops'", costs["report"].seconds / costs["ops"].seconds, at_most=4)
    show("size of the page", page.stat().st_size / 1e6, " MB", at_most=15)
    if not find_chromium():
        print("  Opening it was not measured: no Chromium on PATH or in OPSCOPE_CHROMIUM.")
        return
    with chromium() as browser:
        rounds = [seconds_until_usable(browser, page) for _ in range(ROUNDS)]
    show("from opening until the summary is drawn", statistics.median(r[0] for r in rounds), " s")
    show("until the timeline is drawn too", statistics.median(map(sum, rounds)), " s", at_most=3)


if __name__ == "__main__":
    main()
