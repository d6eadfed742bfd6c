"""Why the time of one operator, module or kernel changed."""

from typing import NamedTuple

from opscope.analyses.diff.costs import PerStep, Signature, Tally
from opscope.derived import stats
from opscope.model.formatting import clipped, format_time
from opscope.model.report import microseconds

# A change in the work is certain, and a change in speed may be noise. So the first is named
# even where it explains only this much.
_EXPLAINS = 0.3
_ROUNDING = 1e-6

IN_SPEED = ("slower_per_call", "faster_per_call")


class Reason(NamedTuple):
    """A value of the column ``cause``, and the evidence for it."""

    word: str
    detail: str | None = None


def cause_of(base: Tally | None, new: Tally | None) -> Reason:
    """Split the change into calls, inputs and speed, and name the part that explains it."""
    if base is None or new is None:
        return Reason("new" if base is None else "gone")
    change, steady = new.time - base.time, new.steady_time - base.steady_time
    if abs(change) < _ROUNDING:
        return Reason("unchanged")
    if abs(steady) < _ROUNDING:
        return Reason("occasional_slow_calls", "otherwise unchanged")
    cause = _steady_cause(base, new, steady)
    if steady / change >= (_EXPLAINS if cause.word in IN_SPEED else 0):
        return cause
    return Reason("occasional_slow_calls", f"otherwise {signed_time(microseconds(steady))}")


def signed_time(us: float) -> str:
    """Such as "+1.20 ms"."""
    return ("+" if us > 0 else "") + format_time(us)


def _steady_cause(base: Tally, new: Tally, change: float) -> Reason:
    before, after = base.by_signature, new.by_signature
    if set(before) == {Signature()} or set(after) == {Signature()}:
        before, after = ({Signature(): PerStep(t.calls, t.steady_time)} for t in (base, new))
    removed, added = _surplus(before, after), _surplus(after, before)
    went, came = _total(removed), _total(added)
    replaced = min(went.calls, came.calls)
    by_inputs = replaced * (came.time / came.calls - went.time / went.calls) if replaced else 0.0
    by_calls = came.time - went.time - by_inputs

    if max(by_calls / change, by_inputs / change) >= _EXPLAINS:
        if by_calls / change < by_inputs / change:
            return _other_inputs(removed, added)
        word = "more_calls" if new.calls > base.calls else "fewer_calls"
        return Reason(word, f"{base.calls:,.4g} to {new.calls:,.4g} calls a step")
    return _other_kernel(base, new, change) or Reason(
        "slower_per_call" if change > 0 else "faster_per_call"
    )


def is_beyond_noise(base: Tally, new: Tally) -> bool | None:
    """Whether the change stands out from the spread of steps or runs; None if that is unknown."""
    if base.variance is None or new.variance is None:
        return None
    change = new.time - base.time
    return abs(change) > _ROUNDING and stats.is_beyond_noise(change, (base.variance, new.variance))


def _surplus(
    these: dict[Signature, PerStep], those: dict[Signature, PerStep]
) -> dict[Signature, PerStep]:
    """The calls among ``these`` that have no counterpart with the same inputs."""
    surplus = {}
    for signature, cost in these.items():
        extra = cost.calls - (those[signature].calls if signature in those else 0)
        if extra > _ROUNDING:
            surplus[signature] = PerStep(extra, cost.time * extra / cost.calls)
    return surplus


def _total(costs: dict[Signature, PerStep]) -> PerStep:
    return PerStep(sum(c.calls for c in costs.values()), sum(c.time for c in costs.values()))


def _other_inputs(removed: dict[Signature, PerStep], added: dict[Signature, PerStep]) -> Reason:
    after = max(added, key=lambda signature: added[signature].time)

    def likeness(before: Signature) -> tuple[int, float]:
        sizes = zip(before.shapes.split(), after.shapes.split(), strict=False)
        return sum(a == b for a, b in sizes), removed[before].time

    before = max(removed, key=likeness)
    if before.shapes == after.shapes:
        return Reason("other_dtypes", f"{_distinct(before.dtypes)} to {_distinct(after.dtypes)}")
    return Reason("other_shapes", f"{before.shapes or 'none'} to {after.shapes or 'none'}")


def _distinct(dtypes: str) -> str:
    return ", ".join(dict.fromkeys(dtypes.replace("c10::", "").split(", ")))


def _other_kernel(base: Tally, new: Tally, change: float) -> Reason | None:
    went = {name: time for name, time in base.kernels.items() if name not in new.kernels}
    came = {name: time for name, time in new.kernels.items() if name not in base.kernels}
    if sum((came if change > 0 else went).values()) < _EXPLAINS * abs(change):
        return None
    before, after = (max(side, key=side.__getitem__, default=None) for side in (went, came))
    if not before or not after:
        detail = f"now {_short(after)}" if after else f"was {_short(before or '')}"
    elif _short(before) == _short(after):
        detail = f"another variant of {_short(after)}"
    else:
        detail = f"{_short(before)} to {_short(after)}"
    return Reason("other_kernel", detail)


def _short(kernel: str) -> str:
    """Without the template and call arguments that make up most of a C++ name."""
    bare = kernel.removeprefix("void ").replace("(anonymous namespace)::", "")
    bare = bare.partition("<")[0].partition("(")[0].strip() or kernel
    return clipped(bare, 48)
