"""Sentences about a whole run, which ``steps``, ``summary`` and their findings share."""

from opscope.derived.odd_steps import OddStep
from opscope.derived.whole_run import Slowdown, WholeRun
from opscope.model.formatting import clipped, counted, format_list, format_location, format_ns
from opscope.model.history import Activity

#: What each ``cause`` and each ``part`` is called.
DOING = {
    "start_up": "start-up",
    "steps": "the steps' own work",
    "data": "waiting for data",
    "saving": "saving",
    "evaluating": "evaluating",
    "compiling": "compiling",
    "logging": "logging",
    "importing": "importing",
    "garbage_collection": "collecting garbage",
    "busy_machine": "waiting for a core",
    "other": "other work in slow steps",
    "unknown": "slow steps with no sample",
    "after_steps": "after the last step",
    "opscope": "opscope's own work",
}
_LEAST_SHARE = 0.02
_LONGEST_TEXT = 60


def doing(activity: Activity, *, with_line: bool = False) -> str:
    """Such as "saving, in torch.serialization.save", or "running `time.sleep(3)`"."""
    text = activity.text and f"`{clipped(activity.text, _LONGEST_TEXT)}`"
    if activity.cause == "operators":
        words = f"running more operators or slower ones, chiefly {activity.function}"
    elif activity.cause == "unknown":
        words = "for a reason that no sample shows"
    elif activity.cause == "other":
        words = f"running {text or activity.function or 'Python, or waiting'}"
        words += f", in {activity.function}" if text and activity.function else ""
    else:
        words = DOING.get(activity.cause, activity.cause)
        if activity.function and activity.cause in ("saving", "evaluating", "logging"):
            words += f", in {activity.function}"
    line = with_line and format_location(activity.file, activity.line)
    return f"{words} ({line})" if line else words


def which_steps(run: WholeRun, slowdown: Slowdown) -> str:
    """Such as "One step in 20", or "Steps 7, 31 and 2 more"."""
    if slowdown.period:
        return f"One step in {slowdown.period:,} ({counted(slowdown.count, 'time')})"
    numbers = run.number[slowdown.rows].tolist()
    if slowdown.count == 1:
        return f"Step {numbers[0]}"
    if slowdown.count > len(numbers):
        return f"{counted(slowdown.count, 'step')}, from step {numbers[0]} on,"
    return f"Steps {format_list(numbers, 4)}"


def time_sentence(run: WholeRun) -> str:
    """Where the whole run's time went."""
    history, count = run.history, int(run.count.sum())
    so_far = "" if history.is_final else " so far"
    if history.are_requests:
        served = f"The model was called for {counted(count, 'request')}{so_far}"
        if not (times := run.quantiles(0.5, 0.9, 0.99)):
            return f"{served}."
        return (
            "{}. A call took {} at the median, {} at the 90th percentile and {} at the 99th. "
            "The wait between requests is not counted."
        ).format(served, *map(format_ns, times))
    parts = dict(run.where_time_went())
    outside = {part: parts.pop(part) for part in ("start_up", "after_steps", "opscope")}
    if not run.loop_ns:
        return f"The run had {counted(count, 'step')}{so_far}, all of them start-up."
    if (others := [s for s in run.slowdowns if s.activity.cause == "other"]) and (
        others[0].lost_ns >= 0.9 * parts["other"] and others[0].activity.file
    ):
        place = format_location(others[0].activity.file, others[0].activity.line)
        parts[f"slow steps at {place}"] = parts.pop("other")
    shares = [
        f"{time / run.loop_ns:.0%} {DOING.get(part, part)}"
        for part, time in sorted(parts.items(), key=lambda pair: -pair[1])
        if time >= _LEAST_SHARE * run.loop_ns
    ]
    split = ", ".join(shares) if len(shares) > 1 or parts["steps"] < run.loop_ns / 2 else ""
    rest = [f"Start-up, with the first {counted(run.steps(run.cold), 'step')}, took "]
    rest.append(format_ns(outside["start_up"]))
    if history.is_final and outside["after_steps"] >= 0.1 * history.elapsed_ns:
        rest.append(f", and what followed the last step {format_ns(outside['after_steps'])}")
    return (
        f"The run had {counted(count, 'step')}{so_far}. After start-up they took "
        f"{format_ns(run.loop_ns)}{': ' + split if split else ', nearly all in their own work'}. "
        f"{''.join(rest)}."
    )


def odd_sentence(odd: dict[int, OddStep]) -> str:
    """Names the recorded steps that are set apart."""
    number, worst = max(odd.items(), key=lambda pair: pair[1].time_ns)
    did = f"took {format_ns(worst.time_ns)}, {doing(worst.activity, with_line=True)}"
    if len(odd) == 1:
        return f"Recorded step {number} is not typical, and is kept out of the figures: it {did}."
    return (
        f"Recorded steps {format_list(odd)} are not typical, and are kept out of the figures: "
        f"step {number} {did}."
    )


def machine_sentence(run: WholeRun) -> str | None:
    """Says that the machine was busy, if it was."""
    if not run.is_busy:
        return None
    history, others = run.history, ""
    if history.other_cores is not None and history.cores:
        others = f", while other processes used {history.other_cores:.1f} of {history.cores:g}"
    return (
        f"The machine was busy: steps waited for a core {run.queued_share:.0%} of the time"
        f"{others}. Wall times are longer, and vary more, than on an idle one."
    )
