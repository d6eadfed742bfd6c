"""The report of ``opscope fit``."""

from collections.abc import Iterator

import numpy as np

from opscope.model.formatting import format_bytes, format_list
from opscope.model.report import Chart, Column, Guide, Notice, Report, Table, Unit
from opscope.tuning.fit.growth import MOST
from opscope.tuning.fit.search import GOOD_ENOUGH, Search

LARGEST = Column("largest", "Largest", "The largest value that fits, if there is one.", Unit.INDEX)
PREDICTED = Column(
    "predicted_bytes",
    "Predicted",
    "The peak at that value. With `--device`, it is what that device's allocator would reserve.",
)
TENSORS = Column("tensor_bytes", "In tensors", "With `--device`, the most that tensors would hold.")
CAPACITY = Column("capacity_bytes", "Capacity", "What it has to fit in.")
ERROR = Column(
    "error_percent",
    "Error",
    "How far the prediction for a trial was from its peak. The total is that of the last check.",
    signed=True,
)
OF_TRIALS = (
    Column("value", "Value", "What stood for the braces.", Unit.INDEX),
    Column("peak_bytes", "Peak", "The most that tensors held, as `opscope memory` gives it."),
    Column("predicted_bytes", "Predicted", "What the trials before it had predicted."),
    ERROR,
    Column("failure", "Failure", "Why it gave no peak."),
)
OF_KINDS = (
    Column("kind", "Kind", "As in `opscope memory`."),
    Column("live_bytes", "Live", "In use at the predicted peak."),
    Column("live_percent", "Peak %", "Its share of the peak."),
)
# Growth of less than this share of the peak in a step is the size of a list of losses.
_LEAK_SHARE = 0.01


def fit_report(search: Search, title: str, device: str | None) -> Report:
    """What a finished search found."""
    answer, growth = search.largest(), search.growth
    largest = None if _no_answer(search, answer) else answer
    shown = largest or (search.step if not answer else search.samples[-1].value)
    kinds = growth.kinds_at_peak(shown)
    rows = [
        {"kind": kind, "live_bytes": size, "live_percent": 100 * size / kinds.total()}
        for kind, size in kinds.most_common()
    ]
    trials = Table.from_rows(
        "trials",
        "Trials",
        OF_TRIALS,
        (
            {
                "value": attempt.value,
                "peak_bytes": attempt.sample.peak_bytes if attempt.sample else None,
                "predicted_bytes": attempt.predicted,
                "error_percent": _percent(attempt.error),
                "failure": attempt.failure,
            }
            for attempt in search.attempts
        ),
    )
    values = np.linspace(search.step, max(shown, *trials.values["value"]), 50).round()
    values = np.union1d(values, [shown])
    guides = [
        Guide("predicted", values.tolist(), [growth.peak(int(value)) for value in values]),
        Guide("capacity", values[[0, -1]].tolist(), [search.capacity] * 2),
    ]
    marks = {largest: "Largest"} if largest else {}
    return Report(
        title,
        totals={
            LARGEST: largest,
            PREDICTED: search.needs(largest) if largest else None,
            TENSORS: growth.peak(largest) if largest and search.with_allocator else None,
            CAPACITY: search.capacity,
            ERROR: _percent(search.check.error) if search.check and largest else None,
        },
        tables=[trials, Table.from_rows("kinds", f"At the peak, for {shown}", OF_KINDS, rows)],
        warnings=_warnings(search, answer),
        notes=_notes(search, answer, device, kinds["parameter"]),
        charts=[Chart("dots", "Peak", trials, "value", ["peak_bytes"], guides=guides, marks=marks)],
    )


def _percent(share: float | None) -> float | None:
    return None if share is None else 100 * share


def _no_answer(search: Search, answer: int) -> Notice | None:
    peaks = [sample.peak_bytes for sample in sorted(search.samples, key=lambda s: s.value)]
    tried = format_list(sorted(sample.value for sample in search.samples))
    if peaks[-1] < 0.9 * peaks[0] and peaks == sorted(peaks, reverse=True):
        message = f"Memory falls as the number grows ({tried}), so there is no largest that fits."
        return Notice("no_effect", message)
    if answer >= MOST // 2:
        seen = f"The number changes nothing in memory ({tried}). Check that the script uses it."
        if peaks[-1] > 1.01 * peaks[0]:
            seen = f"Memory stops growing ({tried}), as when one batch holds all the data."
        return Notice("no_effect", f"{seen} The peak is {format_bytes(peaks[-1])}, which fits.")
    if answer:
        return None
    least = search.growth.peak(search.step)
    if search.with_allocator:
        least = search.growth.reserved(search.step, None) or least
    return Notice(
        "nothing_fits",
        f"Nothing fits: with {search.step}, the script needs {format_bytes(least)}, and the "
        f"capacity is {format_bytes(search.capacity)}. Shrink the largest kind at the peak.",
    )


def _warnings(search: Search, answer: int) -> Iterator[Notice]:
    last, check = search.samples[-1], search.check
    yield from last.warnings
    if notice := _no_answer(search, answer):
        yield notice
        return
    if check is None and all(sample.value != answer for sample in search.samples):
        yield Notice(
            "fit_unchecked",
            "The prediction was not checked, since no third value could be run here. Take it as a "
            "rough guide, or try again on a machine with more free memory.",
        )
    elif check and abs(check.error or 0) > GOOD_ENOUGH and last.value != answer:
        yield Notice(
            "fit_uncertain",
            f"The last prediction, for {check.value}, missed by {abs(check.error or 0):.0%}, so "
            "the answer may too. Memory may depend on the data, as with lengths that vary, or go "
            "up in stages. Give the script its largest inputs, and leave a margin.",
        )
    lowest = min(sample.value for sample in search.samples)
    for attempt in search.attempts:
        if attempt.failure and lowest < attempt.value <= answer:
            yield Notice(
                "trial_failed",
                f"The script failed with {attempt.value}: {attempt.failure.rstrip('.')}. The "
                "answer is about memory alone, and the script may have a limit of its own, or need "
                "--multiple-of.",
            )
    if last.growth_bytes > _LEAK_SHARE * last.peak_bytes:
        yield Notice(
            "memory_grows",
            f"With {last.value}, memory grew by {format_bytes(last.growth_bytes)} in the last "
            "step, and the answer covers only the first three. To look for a leak, use "
            "`opscope run --memory`.",
        )


def _notes(search: Search, answer: int, device: str | None, parameters: int) -> Iterator[str]:
    if notice := _no_answer(search, answer):
        yield notice.message
        return
    highest = max(sample.value for sample in search.samples)
    if any(sample.value == answer for sample in search.samples):
        yield f"{answer} was small enough to run, so the peak of its tensors is measured."
    else:
        yield f"{answer} was not run. The largest that was is {highest}."
    yield "The trials cover the first three steps, and no later evaluation or checkpoint."
    context = "a context of some hundreds of MiB, which you should take off the capacity"
    if search.samples[-1].device != "cpu":
        yield f"The trials ran on {search.samples[-1].device}. It also holds {context}."
    elif device != "cpu":
        yield (
            f"The trials ran on the CPU. A real device adds what they cannot see: {context}; "
            "workspaces for cuBLAS, cuDNN and NCCL; other kernels for attention and convolution; "
            f"and, during the default update of Adam, up to {format_bytes(parameters)} more. It "
            "does not hold the data that the script leaves on the host, which is counted here."
        )
    if not search.with_allocator and device is None:
        yield "To add the rounding and fragmentation of a GPU's allocator, give --device cuda."
    elif not search.with_allocator and device != "cpu":
        yield f"opscope has no model of the allocator of {device}, so this counts tensors alone."
