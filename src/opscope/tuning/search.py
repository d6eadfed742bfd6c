"""Choosing changes: try each on top of the winners so far, and confirm the lot afresh.

Trying many things finds flukes. So a change joins only on a verdict at a confidence that is raised
for the number of changes, and the result is judged on runs that had no part in choosing it.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from opscope.derived.stats import CONFIDENCE, EQUIVALENT, FASTER, Judgement
from opscope.model.errors import OpscopeError
from opscope.model.formatting import counted, format_ns
from opscope.tuning.changes import CHANGES, excludes, row_of, spell
from opscope.tuning.numerics import Agreement, compare
from opscope.tuning.profile import Profile
from opscope.tuning.records import Numbers
from opscope.tuning.runs import Changes, Script, Timing, TrialFailedError, compare_speed

KEPT, NO_GAIN, REJECTED, FAILED, SKIPPED = "kept", "no_gain", "rejected", "failed", "skipped"
#: A change must save this much to be worth its risk.
_WORTHWHILE = 1 - EQUIVALENT
#: One run is noisy, so a smaller gain earns a second.
_PROMISING = 0.97
_SMALL_GAIN, _LARGE_GAIN = 0.87, 0.75
_MOST_RUNS = 5
#: The numbers of pairs of runs at which the result is judged.
_LOOKS = (3, 5, 8)
_TRIALS_PER_BASELINE = 2
_CONFIRMING_SHARE = 0.35
_HANG_SECONDS, _HANG_FACTOR, _COMPILE_SECONDS = 20, 4, 600
#: What a change that wins takes to try, check and confirm, in runs of the script.
_RUNS_TO_WIN = 16
_NOT_BEGUN, _NOT_FINISHED = "The search ended before its turn", "The search ended during its trials"


@dataclass
class Attempt:
    """What became of one change."""

    change: str
    outcome: str = SKIPPED
    detail: str = _NOT_BEGUN
    #: The changes that had been kept when it was tried, and its speed against those.
    on_top_of: Changes = ()
    speed: Judgement | None = None
    numbers: Agreement | None = None
    timed_out: bool = False
    #: Whether its trials were put off, so that the changes after it had time.
    is_put_off: bool = False

    @property
    def may_hide_a_gain(self) -> bool:
        """Whether it was dropped for what a busy machine could have caused."""
        is_noisy = self.outcome == NO_GAIN and self.speed is not None and _leaves_doubt(self.speed)
        return is_noisy or (self.outcome == FAILED and self.timed_out)

    @property
    def is_open(self) -> bool:
        """Whether the search ended before it was settled."""
        return self.is_put_off or self.detail in (_NOT_BEGUN, _NOT_FINISHED)


class _OutOfTimeError(Exception):
    pass


class Search:
    """Holds what has been found so far, so that it can be reported whenever the search ends."""

    def __init__(self, script: Script, budget: float, say: Callable[[str], None]) -> None:
        self.script, self.budget = script, budget
        self._say = say
        self._began = time.monotonic()
        self._reserve = self._usual_seconds = 0.0
        self.profile: Profile | None = None
        self.attempts: list[Attempt] = []
        self.kept: Changes = ()
        self.timings: dict[Changes, list[Timing]] = defaultdict(list)
        #: The fresh runs of the script as it is, and with the kept changes.
        self.confirming: tuple[list[Timing], list[Timing]] = ([], [])
        #: None until enough fresh runs have judged the kept changes.
        self.is_confirmed: bool | None = None
        #: How the kept changes together compare with the script as it is.
        self.agreement: Agreement | None = None
        #: Why something was left undone: ``budget``, ``interrupted`` or the script's ``failure``.
        self.cut_short: str | None = None
        self.failure = ""
        self._numbers: dict[Changes, Numbers] = {}
        self._repeat: Numbers | None = None
        self._confidence = CONFIDENCE
        self._trials_since_baseline = 0

    @property
    def seconds(self) -> float:
        """How much of the budget is spent."""
        return time.monotonic() - self._began

    def ample_budget(self, changes: Sequence[str]) -> int:
        """The seconds, in whole minutes, within which a search among these changes should end."""
        runs = _RUNS_TO_WIN + 2 * _MOST_RUNS * len(changes)
        compiling = _COMPILE_SECONDS if _compiles(changes) else 0
        return 60 * math.ceil(max(runs * self._usual_seconds + compiling, self.budget) / 60)

    def run(self, only: Sequence[str] | None, *, full_precision: bool) -> None:
        """Search among ``only`` these changes, or among all."""
        self._say("profiling the script as it is")
        profile, self._usual_seconds = self.script.profile(self.budget)
        self.profile = profile
        candidates = list(self._choose(profile, only, full_precision))
        self._say(
            f"a step ends at {profile.process.step_on} and takes about "
            f"{format_ns(profile.step_ns)}; {counted(len(candidates), 'change')} to try"
        )
        if candidates and (_RUNS_TO_WIN + 3 * len(candidates)) * self._usual_seconds > self.budget:
            ample = self.ample_budget([attempt.change for attempt in candidates])
            self._say(f"the budget may be too short for runs this long; --budget {ample} is ample")
        self._confidence = 1 - (1 - CONFIDENCE) / max(len(candidates), 1)
        try:
            for stage in (self._try_each, self._try_again, self._confirm):
                try:
                    stage(candidates)
                except _OutOfTimeError:
                    self.cut_short = "budget"
        except KeyboardInterrupt:
            self.cut_short = "interrupted"
        except OpscopeError as error:
            if not self.timings[()]:
                raise
            self.cut_short, self.failure = "failure", str(error)

    def _choose(
        self, profile: Profile, only: Sequence[str] | None, full_precision: bool
    ) -> Iterator[Attempt]:
        for row in CHANGES.values():
            asked = [change for change in only or () if row_of(change) is row]
            if only is not None and not asked:
                continue
            exact = [change for change in asked if "=" in change]
            obstacle = None if exact else row.obstacle(profile)
            if full_precision and row.lowers_precision:
                obstacle = "It lowers precision"
            if obstacle:
                self.attempts.append(Attempt(row.name, detail=obstacle))
                continue
            for change in exact or [spell(row.name, value) for value in row.values(profile)]:
                self.attempts.append(Attempt(change))
                yield self.attempts[-1]

    # Trials.

    def _limit(self, changes: Changes) -> float:
        """The seconds after which a trial is taken to hang. One may not spend all that is left."""
        left = self.budget - self._reserve - self.seconds
        usual = min((run.seconds for run in self.timings[changes]), default=self._usual_seconds)
        if left < usual:
            raise _OutOfTimeError
        if changes in ((), self.kept):
            return self.budget - self.seconds
        patience = _HANG_SECONDS + _HANG_FACTOR * usual
        if _compiles(changes):
            return min(patience + _COMPILE_SECONDS, left)
        most = min(max(left / 2, 2 * usual), self.budget - self.seconds)
        # What has run before is more likely held up by a busy machine than hung.
        return most if self.timings[changes] else min(patience, most)

    def _time(self, changes: Changes, into: list[Timing] | None = None) -> None:
        assert self.profile is not None
        try:
            timing = self.script.time(self.profile, changes, self._limit(changes))
        except TrialFailedError as failure:
            self._blame(failure, changes)
            raise
        (self.timings[changes] if into is None else into).append(timing)
        if not changes:
            self._usual_seconds = timing.seconds

    def _sample(self, changes: Changes) -> Numbers:
        try:
            return self.script.numbers(changes, self._limit(changes))
        except TrialFailedError as failure:
            if failure.trial.timed_out:
                self._blame(failure, changes)
            raise

    def _blame(self, failure: TrialFailedError, changes: Changes) -> None:
        """Raise something else, unless the failure is the changes' own."""
        if failure.trial.timed_out and self.seconds >= self.budget - self._reserve:
            raise _OutOfTimeError from None
        if not changes:
            raise OpscopeError(
                f"The script fails with no change made, after {counted(failure.steps, 'step')}: "
                f"{failure.trial.explain()}"
            ) from None

    def judge(
        self, base: Sequence[Timing], new: Sequence[Timing], confidence: float = CONFIDENCE
    ) -> Judgement:
        """Steps that wait for workers are uneven by nature, so none of those is an outlier."""
        has_workers = self.profile is not None and self.profile.wanted_workers > 0
        return compare_speed(base, new, confidence, trimmed=not has_workers)

    # Stages.

    def _try_each(self, candidates: list[Attempt]) -> None:
        assert self.profile is not None
        for turn, attempt in enumerate(candidates):
            has_workers = self.profile.workers or any(c.startswith("workers=") for c in self.kept)
            if attempt.change == "persistent_workers" and not has_workers:
                attempt.detail = "The loader has no workers"
            else:
                waiting = len(candidates) - turn - 1
                left = (1 - _CONFIRMING_SHARE) * self.budget - self.seconds
                self._try(attempt, self.seconds + left / (waiting + 1) if waiting else math.inf)

    def _try_again(self, candidates: list[Attempt]) -> None:
        """A small gain is a larger share of a step that later changes have shortened."""
        for attempt in candidates:
            is_near = attempt.speed is not None and attempt.speed.ratio < _PROMISING
            is_beaten = any(excludes(attempt.change, change) for change in self.kept)
            is_due = attempt.is_put_off or (is_near and attempt.on_top_of != self.kept)
            if attempt.outcome == NO_GAIN and is_due and not is_beaten:
                self._try(attempt)

    def _try(self, attempt: Attempt, turn_ends: float = math.inf) -> None:
        others = tuple(change for change in self.kept if not excludes(change, attempt.change))
        changes = (*others, attempt.change)
        self._say(f"trying {attempt.change}" + (f" with {', '.join(others)}" if others else ""))
        attempt.on_top_of = self.kept
        attempt.outcome, attempt.detail = SKIPPED, _NOT_FINISHED
        attempt.is_put_off = False
        try:
            if not self._wins(attempt, changes, turn_ends):
                self._settle(attempt, NO_GAIN, _why_no_gain(attempt, len(self.timings[changes])))
                return
            self._say(f"{attempt.change} is faster; checking its numbers")
            attempt.numbers, together = self._check(changes)
        except TrialFailedError as failure:
            attempt.timed_out = failure.trial.timed_out
            self._settle(attempt, FAILED, str(failure))
            return
        if attempt.numbers.passes and not together.passes:
            attempt.numbers = together
        if not attempt.numbers.passes:
            self._settle(attempt, REJECTED, attempt.numbers.reason)
            return
        for rival in self.attempts:
            if rival.change in self.kept and rival.change not in others:
                rival.outcome, rival.detail = NO_GAIN, f"{attempt.change} is faster"
        self.kept, self.agreement = changes, together
        self._settle(attempt, KEPT, "")
        pair = self._usual_seconds + min(run.seconds for run in self.timings[changes])
        self._reserve = min(1.2 * _LOOKS[0] * pair, _CONFIRMING_SHARE * self.budget)

    def _wins(self, attempt: Attempt, changes: Changes, turn_ends: float) -> bool:
        """Run the kept changes and these in turns, until these have won or no longer can.

        A small gain takes many runs to prove, so it gives way once its share of the time is spent.
        """
        held, new = self.timings[self.kept], self.timings[changes]
        is_held_due = not held or self._trials_since_baseline >= _TRIALS_PER_BASELINE
        while True:
            self._time(self.kept if is_held_due else changes)
            self._trials_since_baseline = 0 if is_held_due else self._trials_since_baseline + 1
            is_held_due = not is_held_due and (len(held) <= len(new) or len(new) % 2 == 0)
            if not new:
                continue
            speed = attempt.speed = self.judge(held, new)
            is_early = len(new) <= 2
            is_dull = speed.ratio > (_PROMISING if is_early else _WORTHWHILE)
            if is_dull and not (is_early and _leaves_doubt(speed)):
                return False
            # Two lone runs say nothing of how runs vary.
            is_sure = len(held) > 1 and self.judge(held, new, self._confidence).verdict == FASTER
            if is_sure and speed.ratio <= _WORTHWHILE:
                return True
            if len(new) >= _MOST_RUNS:
                return False
            if self.seconds > turn_ends and speed.ratio > _SMALL_GAIN:
                attempt.is_put_off = True
                return False

    def _check(self, changes: Changes) -> tuple[Agreement, Agreement]:
        """The numbers against those of the changes kept so far, and against the script's own."""
        new = self._numbers[changes] = self._sample(changes)
        lower = any(row_of(change).rounds_coarsely for change in (*changes, *self.kept))
        try:
            plain = self._numbers[()] = self._numbers.get(()) or self._sample(())
            while True:
                step, whole = (
                    compare(plain, self._repeat or plain, base, new, lower_precision=lower)
                    for base in (self._numbers[self.kept], plain)
                )
                if self._repeat or (step.passes and whole.passes):
                    return step, whole
                self._repeat = self._sample(())  # The script may differ as much from itself.
        except TrialFailedError as failure:
            unknown = Agreement(None, f"The script's own numbers could not be read: {failure}")
            return unknown, unknown

    def _confirm(self, _: list[Attempt]) -> None:
        if not self.kept:
            return
        self._reserve = 0.0
        self._say(f"confirming {', '.join(self.kept)} in fresh runs")
        base, new = self.confirming
        # Each look is another chance of a fluke.
        confidence = 1 - (1 - CONFIDENCE) / len(_LOOKS)
        while len(new) < _LOOKS[-1]:
            try:
                # Each side goes first in turn, so that a drift favours neither.
                for changes, runs in [((), base), (self.kept, new)][:: -1 if len(new) % 2 else 1]:
                    self._time(changes, runs)
            except TrialFailedError as failure:
                self._withdraw(FAILED, f"In a later run: {failure}")
                return
            if len(new) in _LOOKS and self.judge(base, new, confidence).verdict == FASTER:
                self.is_confirmed = True
                return
            if len(new) >= _LOOKS[0] and self.judge(base, new).ratio > _PROMISING:
                break
        fresh = 1 / self.judge(base, new).ratio
        self._withdraw(NO_GAIN, f"Fresh runs gave {fresh:.2f}x, which did not confirm the gain")

    def _withdraw(self, outcome: str, detail: str) -> None:
        for attempt in (each for each in self.attempts if each.outcome == KEPT):
            self._settle(attempt, outcome, detail)
        self.kept, self.is_confirmed, self.agreement = (), False, None

    def _settle(self, attempt: Attempt, outcome: str, detail: str) -> None:
        attempt.outcome, attempt.detail = outcome, detail
        speed = f" at {1 / attempt.speed.ratio:.2f}x" if attempt.speed else ""
        self._say(f"{attempt.change}: {outcome.replace('_', ' ')}{speed}. {detail}".rstrip())


def _compiles(changes: Sequence[str]) -> bool:
    return any(row_of(change).name == "compile" for change in changes)


def _leaves_doubt(speed: Judgement) -> bool:
    """Whether the runs were so noisy that a large gain could hide in them."""
    return speed.low is None or speed.low < _LARGE_GAIN


def _why_no_gain(attempt: Attempt, runs: int) -> str:
    """A loser gets too few runs to show how runs vary, so this says only what was seen."""
    assert attempt.speed is not None
    if attempt.is_put_off:
        return "There was no time to tell it from noise"
    if attempt.speed.ratio <= _WORTHWHILE:
        return "The gain could be noise"
    if _leaves_doubt(attempt.speed):
        return "The runs were too noisy to tell"
    seen = f"saved under {EQUIVALENT:.0%}" if attempt.speed.ratio < 1 else "showed no gain"
    return f"It {seen} in {counted(runs, 'run')}"
