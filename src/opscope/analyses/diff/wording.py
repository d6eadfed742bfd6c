"""Saying what a comparison found: the verdict first, and then its clearest cause."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opscope.analyses.diff.causes import IN_SPEED, signed_time
from opscope.derived.stats import EQUIVALENT, FASTER, SLOWER, UNCHANGED, Judgement, in_words
from opscope.model.formatting import clipped, format_ns, format_time
from opscope.model.report import Row, Table
from opscope.model.torch_names import STEP_NAME

#: Causes that a busy machine can fake. A change in the calls or their inputs is certain.
_MAY_BE_NOISE = (*IN_SPEED, "outside_operators", "occasional_slow_calls")
#: A certain change is the clearer cause if it is this share of the largest one.
_NEARLY_AS_LARGE = 0.5
#: Settings that explain a change better than any operator does, likeliest first.
_SETTINGS = {
    "compiled": "torch.compile",
    "hardware": "the hardware",
    "device": "the device",
    "batch_shape": "the batch",
    "threads": "the number of threads",
    "world_size": "the number of ranks",
}


def lead(
    judgement: Judgement,
    doubt: str | None,
    samples: tuple[float, float] | None,
    differing: Sequence[Mapping[str, str]],
    tables: Mapping[str, Table],
) -> Iterator[str]:
    """The sentences above the figures. ``samples`` are each side's in one step, if they differ."""
    times = f"{format_ns(judgement.new)} against {format_ns(judgement.base)}"
    changed = judgement.verdict in (SLOWER, FASTER)
    if changed:
        yield f"A step of the new side is {in_words(judgement.ratio)}: {times}."
    elif judgement.verdict == UNCHANGED:
        yield f"A step takes as long as before, to within {EQUIVALENT:.0%}: {times}."
    else:
        yield f"It is not clear whether a step changed: {times}."
    if samples:
        ratio = judgement.ratio * samples[0] / samples[1]
        yield (
            f"{'But it' if changed and (ratio < 1) != (judgement.ratio < 1) else 'It'} holds "
            f"{samples[1]:,.0f} samples against {samples[0]:,.0f}, so in samples a second the new "
            f"side is {in_words(ratio)}."
        )
    if doubt:
        yield doubt
    if changed:
        settings = {row["kind"]: row for row in differing}
        causes = [
            f"{words} ({settings[kind]['base']} to {settings[kind]['new']})"
            for kind, words in _SETTINGS.items()
            if kind in settings
        ][:1]
        causes += filter(None, [_clearest_row(tables, judgement, is_busy=bool(doubt))])
        if causes:
            yield f"The clearest cause: {'. Among operators: '.join(causes)}."


def _clearest_row(
    tables: Mapping[str, Table], judgement: Judgement, *, is_busy: bool
) -> str | None:
    table = tables.get("host_ops" if _idle_change(tables, judgement) else "ops")
    changes = _changes(table, judgement) if table else []
    if not changes:
        return None
    large = (pair for pair in changes if pair[0] / changes[0][0] >= _NEARLY_AS_LARGE)
    change, row = next(
        (pair for pair in large if pair[1]["cause"] not in _MAY_BE_NOISE), changes[0]
    )
    if (
        row["cause"] in _MAY_BE_NOISE
        and row["beyond_noise"] is False
        and not _agree(tables, judgement)
    ):
        return None
    name = "the time outside operators" if row["name"] == STEP_NAME else clipped(row["name"])
    cause = row["cause"]
    if cause in ("new", "gone"):
        what = f"is {cause}"
    elif (
        row["name"] == STEP_NAME
        or cause == "occasional_slow_calls"
        or not row["base_us"] * row["new_us"]
    ):
        what = f"went from {format_time(row['base_us'])} to {format_time(row['new_us'])}"
    elif cause in ("more_calls", "fewer_calls"):
        what = f"went from {row['detail']}"
    else:
        what = f"is {in_words(row['new_us'] / row['base_us'])}"
        if cause not in IN_SPEED:
            what += f" with {cause.replace('_', ' ')}, {row['detail']}"
    return f"{name} {what} ({signed_time(change)} a step{', waits included' * is_busy})"


def largest_change(tables: Mapping[str, Table], judgement: Judgement) -> str | None:
    """Name the largest change that goes the ratio's way. Where devices wait, look on the host."""
    if idle := _idle_change(tables, judgement):
        on_host = _first_change(tables["host_ops"], judgement)
        return f"device idle time, {signed_time(idle)} a step" + (
            f"; on the host, {on_host}" if on_host else ""
        )
    return _first_change(tables["ops"], judgement)


def recorded_steps_disagree(tables: Mapping[str, Table], judgement: Judgement) -> bool:
    """Whether the steps that explain a change went the other way from those that were judged."""
    return judgement.verdict in (SLOWER, FASTER) and not _agree(tables, judgement)


def _agree(tables: Mapping[str, Table], judgement: Judgement) -> bool:
    parts = (row for row in tables["parts"].rows if row["kind"] != "profiler_and_noise")
    return bool(sum(row["delta_us"] for row in parts) * (judgement.ratio - 1) > 0)


def _idle_change(tables: Mapping[str, Table], judgement: Judgement) -> float | None:
    """The change in the device's idle time, if that outweighs every operator's."""
    if "host_ops" not in tables:
        return None
    idle = next((row["delta_us"] for row in tables["parts"].rows if row["kind"] == "idle"), 0)
    largest = max((abs(change) for change, _ in _changes(tables["ops"], judgement)), default=0)
    return idle if abs(idle) > largest and idle * (judgement.ratio - 1) >= 0 else None


def _changes(table: Table, judgement: Judgement) -> list[tuple[float, Row]]:
    """The rows that changed the way the step did, largest first, and by how much.

    Stalls do not count if the verdict left them out.
    """
    steady = judgement.verdict in (SLOWER, FASTER) and judgement.trimmed

    def change(row: Mapping[str, Any]) -> float:
        stalled = steady and row["cause"] == "occasional_slow_calls"
        return float(row["delta_us"] - row["stall_us"] * stalled)

    pairs = ((change(row), row) for row in table.rows)
    same_way = (pair for pair in pairs if pair[0] and pair[0] * round(judgement.ratio - 1, 9) >= 0)
    return sorted(same_way, key=lambda pair: -abs(pair[0]))


def _first_change(table: Table, judgement: Judgement) -> str | None:
    if not (changes := _changes(table, judgement)):
        return None
    change, first = changes[0]
    said = f"{clipped(first['name'])}, {signed_time(change)} a step"
    if change != first["delta_us"]:
        return f"{said} without its stalls"
    is_doubtful = first["cause"] in _MAY_BE_NOISE and judgement.verdict not in (SLOWER, FASTER)
    return f"{said} ({first['cause'].replace('_', ' ')}{', perhaps noise' * is_doubtful})"
