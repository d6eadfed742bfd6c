"""Findings about all the steps of a run, recorded or not."""

from collections.abc import Iterator

from opscope.analyses import run_words
from opscope.analyses.findings.evidence import Evidence
from opscope.analyses.findings.on_host import input_starvation
from opscope.analyses.findings.rules import Found, Needs, Rule
from opscope.derived.odd_steps import odd_steps
from opscope.derived.source_lines import SourceLine
from opscope.derived.whole_run import NAMED_CAUSES, Slowdown, WholeRun, run_of
from opscope.model.formatting import counted, format_list, format_ns
from opscope.model.history import Activity
from opscope.model.report import Place

_MILLISECOND = 1_000_000
_ADVICE = {
    "saving": "Save less often, or in the background with torch.distributed.checkpoint.async_save.",
    "evaluating": "Evaluate less often or on fewer batches, under torch.inference_mode().",
    "compiling": "`opscope compiled` gives the reason for each compile.",
    "logging": "Log less often, or hand the writing to another thread.",
    "importing": "Import before the loop starts.",
    "garbage_collection": "Call gc.freeze() once the model and data are built, so that collections "
    "skip them, and take any gc.collect() out of the loop.",
    "data": "If that is each epoch's start, give the DataLoader persistent_workers=True.",
}
#: A line that a busy machine happened to interrupt loses no more than this.
_SCHEDULING_NS = 50 * _MILLISECOND
_MOST_NAMED = 3


@Rule(shown_by="steps", explains_idle=False)
def slow_steps(
    evidence: Evidence, *, share: float = 0.03, least_ns: int = 100 * _MILLISECOND
) -> Iterator[Found]:
    """Steps that are not typical lose {share} of the whole loop's time, and {least_ns}. Waits for
    a core do not count, nor does what another finding explains.
    """
    trace, run = evidence.trace, run_of(evidence.trace)
    if run is None:
        yield from _among_recorded(evidence, share, least_ns)
        return
    if run.history.are_requests:
        return
    starves = bool(input_starvation.findings(evidence))
    found = [
        slowdown
        for slowdown in run.slowdowns
        if _is_the_scripts(run, slowdown)
        and not (slowdown.activity.cause == "data" and starves)
        and not (slowdown.activity.cause == "compiling" and run.recorded[slowdown.rows].all())
    ]
    lost = sum(slowdown.lost_ns for slowdown in found)
    if lost < max(share * run.loop_ns, least_ns):
        return
    named = [s for s in found[:_MOST_NAMED] if s is found[0] or s.lost_ns >= 0.01 * run.loop_ns]
    sentences = [
        f"{run_words.which_steps(run, s)} spent {format_ns(s.lost_ns / s.count)}"
        f"{' each' * (s.count > 1)} {run_words.doing(s.activity, with_line=s is not found[0])}."
        for s in named
    ]
    yield Found(
        f"Slow steps add {format_ns(lost)}, which is {lost / run.loop_ns:.0%} of the loop; a "
        f"typical step takes {format_ns(run.typical_ns or 0)}. {' '.join(sentences)}",
        " ".join(dict.fromkeys(_advice(s.activity, trace.world_size) for s in named[:2])),
        lost,
        _line(found[0].activity),
        place=Place(step=run.first_recorded(found[0].rows)),
        steps=run.steps(~run.cold),
    )


def _advice(activity: Activity, ranks: int | None) -> str:
    in_torch = (activity.function or "").startswith(("torch.autograd.", "torch.distributed."))
    if activity.cause == "other" and in_torch and (ranks or 1) > 1:
        return "It may be waiting for another rank: see each with `opscope steps --rank N`."
    return _ADVICE.get(activity.cause, "Do that less often, or off the loop's thread.")


def _is_the_scripts(run: WholeRun, slowdown: Slowdown) -> bool:
    """A machine's own hiccups land on any line, and are short and irregular."""
    cause, delay = slowdown.activity.cause, slowdown.lost_ns / slowdown.count
    if cause == "busy_machine":
        return False
    if cause in (*NAMED_CAUSES, "garbage_collection") or slowdown.period:
        return True
    return delay >= max(_SCHEDULING_NS, (3 if run.is_busy else 1) * (run.typical_ns or 0))


def _among_recorded(evidence: Evidence, share: float, least_ns: int) -> Iterator[Found]:
    odd = {
        number: step
        for number, step in odd_steps(evidence.trace).items()
        if step.activity.cause not in ("compiling", "data")
    }
    lost = sum(step.delay_ns for step in odd.values())
    if lost >= least_ns and evidence.share(lost) >= share:
        number, worst = max(odd.items(), key=lambda pair: pair[1].delay_ns)
        yield Found(
            f"Slow steps ({format_list(odd)}) add {format_ns(lost)}, which is "
            f"{evidence.share(lost):.0%} of the recorded time. Step {number} spent "
            f"{format_ns(worst.delay_ns)} {run_words.doing(worst.activity)}.",
            "If that recurs, do it less often. `opscope run` times every step, and so tells.",
            lost,
            _line(worst.activity),
            place=Place(step=number),
        )


def _line(activity: Activity) -> SourceLine | None:
    return SourceLine(activity.file, activity.line) if activity.file and activity.line else None


@Rule(needs=Needs.CPU_ONLY, shown_by="steps")
def too_many_threads(evidence: Evidence, *, share: float = 0.1) -> Iterator[Found]:
    """On a CPU, torch runs several threads, and more than there are cores for. Either the ranks
    have more than all the cores, or other work leaves too few and steps wait {share} of the time.
    """
    run, process = run_of(evidence.trace), evidence.trace.process
    if run is None or process is None or not run.history.cores or (process.threads or 1) < 2:
        return
    history, threads, cores = run.history, process.threads or 1, run.history.cores
    ranks, waits = max(history.local_ranks, 1), run.queued_share or 0
    if threads * ranks > cores + 0.5:
        free = cores / ranks
        others = f" in each of {ranks} ranks" if ranks > 1 else ""
        why = f"{others}, on {cores:g} {'core' if cores == 1 else 'cores'}"
    elif waits >= share and threads > (free := cores - (history.other_cores or 0)) + 0.5:
        why = f", while other processes use {cores - free:.1f} of the {cores:g} cores"
    else:
        return
    waited = f" Steps waited for a core {waits:.0%} of the time." if waits >= 0.01 else ""
    yield Found(
        f"torch runs {counted(threads, 'thread')}{why}. Each operator then waits for whichever "
        f"thread has no core.{waited}",
        f"Set OMP_NUM_THREADS={max(int(free), 1)}, or call torch.set_num_threads.",
        # A thread that spins while it waits for another shows no wait, so this is the upper bound.
        run.total(run.wall, ~run.cold & ~run.slow) * max(waits, 1 - max(free, 1) / threads),
        steps=run.steps(~run.cold),
    )
