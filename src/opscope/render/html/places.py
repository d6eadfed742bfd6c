"""Finding a row's or a finding's ``Place`` among the timeline's boxes."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from opscope.model.page import Boxes, Category
from opscope.model.report import Place, Table, Unit
from opscope.model.torch_names import BACKWARD_WRAPPER, STEP_NAME
from opscope.render.cells import is_known
from opscope.render.names import compact_code, shorten

_LONGEST_SHAPES = 300

#: For the page's script: ``from`` and ``to`` in nanoseconds, ``groups`` of boxes, or both.
#: Each group is given as its distance from the one before, which deflates to almost nothing.
Target = dict[str, Any]


def fact_text(key: str, value: Any) -> str:
    """A fact about a box, as the page's tables write it too."""
    if value is None:
        return ""
    if key.endswith("line"):
        return f"{value[0]}:{value[1]}"
    if key == "shapes":
        text = shorten(compact_code(str(list(value))), Unit.CODE, _LONGEST_SHAPES)
        return text if any(value) else ""
    return str(value)


def place_keys(table: Table) -> dict[str, str]:
    """The column that gives each field of a row's ``Place``."""
    keys = {"name": "op"} | {key: key for key in Place._fields if key in table.values}
    named = {**keys, **table.located_by}
    return {part: key for part, key in named.items() if key and key in table.values}


class Places:
    """An index of a page's timeline. Without a timeline, nothing has a place."""

    def __init__(self, timeline: Boxes | None) -> None:
        self._timeline = timeline
        self._having: dict[tuple[str, str], set[int]] = defaultdict(set)
        self._calls: set[int] = set()
        self._gaps: set[int] = set()
        if timeline is None:
            return
        self._calls = set(timeline.groups.calls.nonzero()[0].tolist())
        self._gaps = set((timeline.groups.category == Category.GAP).nonzero()[0].tolist())
        for key, values in timeline.groups.facts.items():
            for group, value in enumerate(values):
                for text in self._spellings(key, fact_text(key, value), timeline):
                    self._having[key.removeprefix("library_"), text].add(group)

    @staticmethod
    def _spellings(key: str, text: str, timeline: Boxes) -> Iterator[str]:
        """Each value that a row may have and mean this one."""
        if text:
            yield text
        if key == "module":
            while text := timeline.module_parents.get(text, ""):
                yield text
        elif key == "operator" and text.startswith(BACKWARD_WRAPPER):
            yield text.removeprefix(BACKWARD_WRAPPER)
        elif key == "name" and text.startswith(STEP_NAME.replace("*", "#")):
            yield STEP_NAME

    def of_rows(self, table: Table) -> list[Target | None] | None:
        """The target of each row, or None if no row has one."""
        if self._timeline is None:
            return None
        keys = place_keys(table)
        rows = zip(*(table.values[key] for key in keys.values()), strict=True)
        places = table.places or (Place(**dict(zip(keys, row, strict=True))) for row in rows)
        targets = list(map(self.of, places))
        return targets if any(targets) else None

    def of(self, place: Place) -> Target | None:
        """Where the page should go, or None if the timeline shows nothing of it."""
        if self._timeline is None:
            return None
        if place.start_us is not None and is_known(place.start_us):
            start = round(place.start_us * 1000)
            end = start + round((place.duration_us or 0) * 1000)
            first, last = self._timeline.home_ns
            if start <= last and end >= first:
                return {"from": start, "to": end}
        distances = [b - a for a, b in pairwise([0, *self._groups(place)])]
        target: Target = {"groups": distances} if distances else {}
        if place.step is None:
            return target or None
        if place.step not in self._timeline.steps:
            return None
        return target | dict(zip(("from", "to"), self._timeline.steps[place.step], strict=True))

    def _groups(self, place: Place) -> list[int]:
        """Those that meet each condition in turn. One that would leave none is passed over."""
        is_gap = ("cause", place.cause) in self._having
        conditions = {
            "cause": place.cause,
            "stretch": place.stretch,
            "operator" if is_gap else "name": place.name,
            "line": (place.file, place.line) if place.file else None,
            "module": place.module,
            "shapes": place.shapes,
            "phase": None if place.name else place.phase,
        }
        found: set[int] = set()
        for key, value in conditions.items():
            having = self._having.get((key, fact_text(key, value)), set())
            # Shapes alone do not say which operator is meant.
            found = (found & having or found) if found or key == "shapes" else having
        # The other boxes only repeat the calls, or divide the gaps by cause.
        return sorted(found if is_gap else found & self._calls or found & self._gaps or found)
