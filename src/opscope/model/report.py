"""The answer to one question: totals, tables, findings and warnings."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any, Literal, NamedTuple

from opscope.model.errors import UsageError, require

JSON_SCHEMA = 1
#: One row of a table, by column key.
Row = dict[str, Any]


class Unit(Enum):
    """What a column or total measures. Renderers format a value by its unit alone."""

    NAME = "name"  # An operator, kernel or module; may be shortened to fit.
    PATH = "path"  # A file; its end matters most.
    CODE = "code"  # Source text, shapes or a stack.
    TEXT = "text"  # Prose or a single word; wrapped, never shortened.
    INDEX = "index"  # A line, rank or step number: no separators, never summed.
    COUNT = "count"
    MICROSECONDS = "us"
    BYTES = "bytes"
    PERCENT = "percent"  # 0 to 100.
    RATIO = "ratio"
    NUMBER = "number"
    FLOPS = "flops"
    FLOPS_PER_SECOND = "flop/s"
    BYTES_PER_SECOND = "bytes/s"
    PER_SECOND = "1/s"
    FLAG = "flag"


_ENDINGS = {
    "_us": Unit.MICROSECONDS,
    "_bytes": Unit.BYTES,
    "_percent": Unit.PERCENT,
    "flops_per_second": Unit.FLOPS_PER_SECOND,
    "bytes_per_second": Unit.BYTES_PER_SECOND,
}


def microseconds(nanoseconds: float) -> float:
    """Convert a trace's nanoseconds to a report's microseconds."""
    return float(nanoseconds) / 1000


@dataclass(frozen=True)
class Column:
    """One figure, declared once for every format and for the manual.

    Formats for people leave out a column or total that is None throughout; JSON keeps it.
    """

    key: str
    title: str
    meaning: str
    #: Needed only where the key's ending, such as ``_us``, does not give it. The default is text.
    given_unit: Unit | None = None
    #: On a narrow terminal the highest numbers go first; 0 always stays.
    drop_order: int = 0
    #: Kept in JSON and CSV, but left out of the formats for people.
    data_only: bool = False
    #: Show a plus sign on positive values, as changes need.
    signed: bool = False
    #: The key of a column that takes this one's place for people, in the rows where it is known.
    gives_way_to: str | None = None

    @cached_property
    def unit(self) -> Unit:
        """What the values measure."""
        promised = (unit for ending, unit in _ENDINGS.items() if self.key.endswith(ending))
        return self.given_unit or next(promised, Unit.TEXT)

    def for_device(self, device_label: str | None) -> Column:
        """Fill in ``{device}`` in the title with a name such as CUDA."""
        return replace(self, title=self.title.format(device=device_label or "Device"))


@dataclass(frozen=True)
class Notice:
    """A warning: something was repaired, skipped or is not known."""

    code: str
    message: str


class Place(NamedTuple):
    """Where a row or a finding is on the HTML page's timeline.

    With a start, it is that stretch of time. Otherwise it is the events that meet every condition.
    """

    #: Counted from the first event.
    start_us: float | None = None
    duration_us: float | None = None
    step: int | None = None
    #: Of an operator, label or kernel.
    name: str | None = None
    shapes: Sequence[Any] | None = None
    #: Those below it are included.
    module: str | None = None
    file: str | None = None
    line: int | None = None
    #: Why a device was idle, which stands for those gaps.
    cause: str | None = None
    #: The part of a step, such as ``backward``.
    phase: str | None = None
    #: The first of the ``details`` of a chart on the timeline, which stands for those stretches;
    #: or a device, which stands for its gaps.
    stretch: str | None = None

    @classmethod
    def between(cls, start_ns: float, end_ns: float) -> Place:
        """A stretch of time, from a trace's nanoseconds."""
        return cls(microseconds(start_ns), microseconds(end_ns - start_ns))


@dataclass(frozen=True)
class Finding:
    """Something worth changing, with an estimate of the time that it could save."""

    code: str
    message: str
    advice: str
    at_stake_us: float | None = None
    file: str | None = None
    line: int | None = None
    #: The command whose report shows the evidence, such as ``idle``.
    evidence: str | None = None
    #: A telling example on the timeline. The default is the events of its file and line.
    place: Place | None = field(default=None, compare=False)
    #: How many steps the time at stake is spread over.
    steps: int | None = field(default=None, compare=False)

    def _json(self) -> Row:
        return {key: value for key, value in vars(self).items() if key not in ("place", "steps")}


_FINDING_COLUMNS = (
    Column("code", "Code", "The kind of finding."),
    Column("message", "Finding", "What was seen."),
    Column("advice", "Advice", "What to change."),
    Column("at_stake_us", "At stake", "An estimate of the time that the advice would save."),
    Column("file", "File", "The source file responsible.", Unit.PATH),
    Column("line", "Line", "The line in that file.", Unit.INDEX),
)


@dataclass(frozen=True, repr=False)
class Table:
    """Rows of plain Python values, held by column. None means unknown."""

    name: str
    title: str
    columns: Sequence[Column]
    #: One list per column key.
    values: Mapping[str, Sequence[Any]]
    #: Rows that formats for people show when no limit is given; None shows all.
    default_limit: int | None = 20
    #: The key of a column of depths by which the first column is indented, for a tree.
    indent_by: str | None = None
    #: Kept in JSON and CSV and for charts, but not printed as a table.
    data_only: bool = False
    #: A column whose key is a field of ``Place``, or is ``op``, says where each row is on the
    #: timeline. This names other columns by field, as in ``{"duration_us": "idle_us"}``, or None
    #: for a field whose column means something else.
    located_by: Mapping[str, str | None] = field(default_factory=dict)
    #: Each row's place, where no column gives it.
    places: Sequence[Place] = ()

    @classmethod
    def from_rows(
        cls,
        name: str,
        title: str,
        columns: Sequence[Column],
        rows: Iterable[Mapping[str, Any]],
        **options: Any,
    ) -> Table:
        """Build a table from one mapping per row; an absent key is None."""
        listed = list(rows)
        values = {column.key: [row.get(column.key) for row in listed] for column in columns}
        return cls(name, title, columns, values, **options)

    def __len__(self) -> int:
        return len(self.values[self.columns[0].key]) if self.columns else 0

    @property
    def rows(self) -> list[dict[str, Any]]:
        """One dict per row, keyed as in the JSON output."""
        keys = [column.key for column in self.columns]
        cells = zip(*(self.values[key] for key in keys), strict=True)
        return [dict(zip(keys, row, strict=True)) for row in cells]

    def head(self, limit: int | None) -> Table:
        """The first ``limit`` rows, or all of them for None."""
        if limit is None or limit >= len(self):
            return self
        values = {key: cells[:limit] for key, cells in self.values.items()}
        return replace(self, values=values, places=self.places[:limit])

    def to_pandas(self) -> Any:
        """The table as a pandas DataFrame."""
        return require("pandas", "Table.to_pandas()").DataFrame(self._lists())

    def to_polars(self) -> Any:
        """The table as a polars DataFrame."""
        return require("polars", "Table.to_polars()").DataFrame(self._lists(), strict=False)

    def _lists(self) -> dict[str, list[Any]]:
        return {column.key: list(self.values[column.key]) for column in self.columns}

    def __repr__(self) -> str:
        return repr(Report(self.title, tables=[replace(self, data_only=False)]))

    def _repr_html_(self) -> str:
        return Report(self.title, tables=[replace(self, data_only=False)])._repr_html_()


class Guide(NamedTuple):
    """A reference line drawn over a chart, in the units of its axes."""

    name: str
    x: Sequence[float]
    y: Sequence[float]


class Chart(NamedTuple):
    """A picture of a table, which only HTML shows.

    Each ``y`` column is one series; with ``series``, the one ``y`` column is split by the values
    of that column. Kinds: ``columns`` (upright, stacked), ``bars`` (lying, side by side, for
    long labels), ``levels`` (a value that holds until the next ``x``), ``heat`` (a row per ``x``, a
    column per series), ``points`` (on logarithmic axes) and ``dots`` (on linear ones). A click on a
    value leads to its row's place on the timeline.

    A ``track`` is drawn on the timeline itself: ``x`` is each stretch's start, ``y`` its duration
    and ``series`` its name. A column ``track``, of indexes into ``Trace.tracks``, also marks the
    stretch on that thread or stream. The values may be numpy arrays.
    """

    kind: Literal["columns", "bars", "levels", "heat", "points", "dots", "track"]
    title: str
    table: Table
    x: str
    y: Sequence[str]
    series: str | None = None
    #: Further columns to show when the pointer is over a value.
    details: Sequence[str] = ()
    guides: Sequence[Guide] = ()
    #: Words for the values of ``x`` that must stand out, such as a peak or a straggler.
    marks: Mapping[Any, str] = {}
    #: The columns of the low and high end of each value's uncertainty.
    interval: tuple[str, str] | None = None
    #: The value of ``y`` that means no change, such as a ratio of 1, which gets a line.
    baseline: float | None = None
    #: A sentence on how to read it.
    caption: str | None = None


class Report:
    """What an analysis returns. It prints as text and displays as tables in a notebook.

    Attributes:
        lead: What must be read first, which is shown above the totals.
        totals: Figures for the whole, by JSON key.
        tables: Each :class:`Table`, by name.
        findings: What is worth changing, most time at stake first.
        warnings: What was repaired, skipped or is not known.
        notes: Plain statements of what the report covers.
        charts: What the HTML format draws above the tables.
    """

    def __init__(
        self,
        title: str,
        *,
        lead: Iterable[str] = (),
        totals: Mapping[Column, Any] | None = None,
        tables: Iterable[Table] = (),
        findings: Iterable[Finding] = (),
        warnings: Iterable[Notice] = (),
        notes: Iterable[str] = (),
        charts: Iterable[Chart] = (),
    ) -> None:
        self.title = title
        self.lead = list(lead)
        self.total_columns = list(totals or ())
        self.totals = {column.key: value for column, value in (totals or {}).items()}
        self.tables = {table.name: table for table in tables}
        self.findings = list(findings)
        self.warnings = list(dict.fromkeys(warnings))
        self.notes = list(notes)
        self.charts = list(charts)

    def table(self, name: str) -> Table:
        """The table of this name; ``totals`` and ``findings`` give those as tables."""
        if name in self.tables:
            return self.tables[name]
        if name == "totals":
            return Table.from_rows(name, "Totals", self.total_columns, [self.totals])
        if name == "findings":
            return Table.from_rows(name, "Findings", _FINDING_COLUMNS, map(vars, self.findings))
        names = ", ".join(dict.fromkeys([*self.tables, "totals", "findings"]))
        raise UsageError(f"This report has no table {name!r}. Choose from: {names}.")

    def only(self, name: str) -> Report:
        """A report of one table, with the same warnings."""
        table = replace(self.table(name), data_only=False)
        return Report(self.title, tables=[table], warnings=self.warnings)

    def to_dict(self, limit: int | None = None) -> dict[str, Any]:
        """The JSON form, with at most ``limit`` rows in each table."""
        return {
            "schema": JSON_SCHEMA,
            **({"lead": list(self.lead)} if self.lead else {}),
            "totals": dict(self.totals),
            "tables": {name: table.head(limit).rows for name, table in self.tables.items()},
            "findings": [finding._json() for finding in self.findings],
            "warnings": [asdict(warning) for warning in self.warnings],
            "notes": list(self.notes),
        }

    def render(
        self,
        format: str = "text",
        *,
        limit: int | None = None,
        width: int | None = None,
        full_names: bool = False,
    ) -> str:
        """Write the report as ``text``, ``markdown``, ``rst``, ``csv``, ``json`` or ``html``."""
        from opscope.render.formats import render

        return render(self, format, limit=limit, width=width, full_names=full_names)

    def __repr__(self) -> str:
        return self.render()

    def _repr_html_(self) -> str:
        from opscope.render.notebook import render_fragment

        return render_fragment(self)
