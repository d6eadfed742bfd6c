"""The path, added up in several ways. Every table adds up to the whole."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from opscope.analyses.critical_path import columns
from opscope.analyses.critical_path.located import Located
from opscope.derived.dependencies.path import CriticalPath
from opscope.derived.dependencies.pieces import Pieces, Spent, Unnamed, names_of
from opscope.derived.operators import NO_OPERATOR, owners
from opscope.model.arrays import Integers, Rows, distinct_pairs, lookup
from opscope.model.kinds import Kind
from opscope.model.report import Column, Row, Table, microseconds

_NO_MODULE = "[outside modules]"
_SHOWN = 5
_MOST_SEGMENTS = 50_000


class Sums:
    """The path's nanoseconds by each key. Equal names on several ranks are one row."""

    def __init__(self, path: CriticalPath, ranks: list[Located]) -> None:
        self._length = path.length
        self._names: Counter[Any] = Counter()
        self._inferred: Counter[Any] = Counter()
        self._operators: Counter[Any] = Counter()
        self._modules: Counter[Any] = Counter()
        self._lines: Counter[Any] = Counter()
        self._ranks: Counter[Any] = Counter()
        self._has_work = any(rank.trace.has_device_time for rank in ranks)
        for part, rank in enumerate(ranks):
            self._add(path, part, rank)

    def _add(self, path: CriticalPath, part: int, rank: Located) -> None:
        trace, places = rank.trace, rank.places
        pieces, time = path.pieces[part], path.times[part]
        names, name = names_of(trace), pieces.name
        inferred = path.inferred.take(pieces.node) | (name == Unnamed.UNRECORDED.number)
        inferred = np.flatnonzero(inferred | (name == Unnamed.LATE_RANK.number))
        if not (trace.host.selected.all() and trace.device.selected.all()):
            name = np.where(pieces.selected(trace), name, Unnamed.NOT_SELECTED.number)
        used, kinds, key = distinct_pairs(name % len(names), pieces.spent)
        words = [kind.word for kind in Spent]
        pairs = [(names[n], words[k]) for n, k in zip(used.tolist(), kinds.tolist(), strict=True)]
        _count(self._names, pairs, key, time)
        _count(self._inferred, pairs, key[inferred], time[inferred])
        self._ranks[trace.rank] += int(time.sum())
        if self._has_work:
            work = np.flatnonzero((pieces.work >= 0) & (name >= 0))
            owner = lookup(owners(trace), pieces.row[work])
            known = lookup(trace.host.kind, owner, 0) != Kind.STEP.value
            name = name.copy()
            name[work] = np.where(known, lookup(trace.host.name, owner), len(trace.names))
            names.insert(len(trace.names), NO_OPERATOR)
            _count(self._operators, names, name, time)

        modules = [*(node.name for node in places.tree.nodes), _NO_MODULE]
        lines = [*(line[:2] for line in places.source.lines), (None, None)]
        if len(modules) == len(lines) == 1:
            self._modules[_NO_MODULE] += int(time.sum())
            self._lines[None, None] += int(time.sum())
            return
        time = path.on_path(part, rank.pieces)
        _count(self._modules, modules, rank.module, time)
        _count(self._lines, lines, rank.line, time)

    @property
    def inferred_percent(self) -> float | None:
        return 100 * self._inferred.total() / self._length if self._length else None

    def path_rows(self) -> list[Row]:
        rows = self._rows(self._names, "name", "kind")
        for row in rows:
            row["inferred_us"] = microseconds(self._inferred[row["name"], row["kind"]])
        return rows

    def kinds(self) -> Table:
        kinds: Counter[str] = Counter()
        for (_, kind), time in self._names.items():
            kinds[kind] += time
        return Table.from_rows(
            "kinds",
            "By kind",
            columns.OF_KINDS,
            self._rows(kinds, "kind"),
            located_by={"stretch": "kind"},
        )

    def others(self) -> list[Table]:
        """People are shown a table only where it says more than the path's own."""
        tables: list[tuple[str, Sequence[Column], Counter[Any], Hashable]] = [
            ("operators", columns.OF_OPERATORS, self._operators, None),
            ("modules", columns.OF_MODULES, self._modules, _NO_MODULE),
            ("lines", columns.OF_LINES, self._lines, (None, None)),
        ]
        if len(self._ranks) > 1:
            tables.insert(0, ("ranks", columns.OF_RANKS, self._ranks, None))
        found = []
        for name, shown, times, unknown in tables:
            hidden = not times.keys() - {unknown}
            if name == "operators" and not self._has_work:
                for (text, _), time in self._names.items():
                    times[text] += time
            rows = self._rows(times, *(column.key for column in shown[:-2]))
            title = f"By {name.removesuffix('s')}"
            found.append(
                Table.from_rows(name, title, shown, rows, default_limit=_SHOWN, data_only=hidden)
            )
        return found

    def _rows(self, times: Counter[Any], *keys: str) -> list[Row]:
        return [
            {
                **dict(zip(keys, key if len(keys) > 1 else [key], strict=True)),
                "path_us": microseconds(time),
                "path_percent": 100 * time / self._length,
            }
            for key, time in times.most_common()
            if time
        ]


def _count(times: Counter[Any], keys: Sequence[Hashable], group: Rows, time: Integers) -> None:
    """A negative group counts from the end of the keys."""
    sums = np.zeros(len(keys), np.int64)
    np.add.at(sums, group, time)
    for number in np.flatnonzero(sums).tolist():
        times[keys[number]] += int(sums[number])


def segments(rank: Located, pieces: Pieces, time: Integers) -> Table:
    """One rank's part of the path in order of time, for the timeline. The longest are kept."""
    rows = np.flatnonzero(time)
    if len(rows) > _MOST_SEGMENTS:
        rows = rows[np.argpartition(-time[rows], _MOST_SEGMENTS)[:_MOST_SEGMENTS]]
    pieces = pieces.where(rows)
    # What a piece loses to the start of the steps is its beginning.
    pieces = pieces._replace(start=pieces.start + pieces.duration - time[rows], duration=time[rows])
    pieces = pieces.where(np.argsort(pieces.start, kind="stable"))
    values: dict[str, Any] = {
        "start_us": pieces.start / 1000,
        "duration_us": pieces.duration / 1000,
        "name": np.array(names_of(rank.trace), object)[pieces.name],
        "kind": np.array([kind.word for kind in Spent], object)[pieces.spent],
        "track": rank.lanes(pieces.node),
    }
    return Table("segments", "Critical path", columns.OF_SEGMENTS, values, data_only=True)
