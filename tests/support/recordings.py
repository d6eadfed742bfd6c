"""Real recordings made in this process, with opscope's instruments."""

import opscope
from opscope.readers.load import load


def record(folder, step, *, steps=1, warmup=1, **options):
    """The trace of some calls of ``step``, after ``warmup`` calls that are not recorded."""
    for _ in range(warmup):
        step()
    with opscope.profile(activities=[opscope.ProfilerActivity.CPU], **options) as profiler:
        for number in range(steps):
            with opscope.record_function(f"ProfilerStep#{number}"):
                step()
    profiler.export_chrome_trace(folder / "recording.json")
    return load(folder / "recording.json")


def module_rows(trace, **options):
    """The rows of real modules and compiled regions, by their ``module``."""
    rows = opscope.modules(trace, **options).tables["modules"].rows
    return {row["module"]: row for row in rows if row["kind"] in ("module", "compiled_region")}


def line_rows(trace):
    """The rows that have a line, by its text."""
    return {row["text"]: row for row in opscope.lines(trace).tables["lines"].rows if row["file"]}
