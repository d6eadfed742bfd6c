"""A :class:`Chart` as a plotly figure. The page adds the theme's colours."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from html import escape
from typing import Any, NamedTuple

from opscope.model.report import Chart, Column, Unit
from opscope.render.cells import TEXT_UNITS, is_known, visible
from opscope.render.html.places import Places, Target, place_keys
from opscope.render.html.tables import page_cell
from opscope.render.names import shorten, shorten_all

_MOST_BARS = 16
_MOST_TEXTS = 8
_MOST_CATEGORY_TICKS = 16
_LONGEST_LABEL = 44
_HEIGHT = 300
_MOST_POINTS = 3000
_OUTLIER = 20
_THINNED = "Of neighbouring values, only the highest and the lowest are drawn."
_LOGARITHMIC = "The scale is logarithmic."
_QUANTITIES = {Unit.MICROSECONDS: "Time", Unit.BYTES: "Size"}
_AXIS_UNITS: dict[Unit, list[tuple[float, str]]] = {
    Unit.MICROSECONDS: [(1, "us"), (1e3, "ms"), (1e6, "s")],
    Unit.BYTES: [(1, "B"), (2**10, "KiB"), (2**20, "MiB"), (2**30, "GiB")],
    Unit.PERCENT: [(1, "%")],
    Unit.FLOPS_PER_SECOND: [(1, "FLOP/s"), (1e9, "GFLOP/s"), (1e12, "TFLOP/s")],
    Unit.BYTES_PER_SECOND: [(1, "B/s"), (1e6, "MB/s"), (1e9, "GB/s")],
}

Figure = dict[str, Any]


class _Series(NamedTuple):
    name: str
    column: Column
    rows: list[int]


class _Axis:
    """Shows values in the one unit that suits the largest of them."""

    def __init__(self, title: str, unit: Unit, values: Sequence[Any]) -> None:
        largest = max((abs(value) for value in values if is_known(value)), default=0)
        units = _AXIS_UNITS.get(unit, [(1, "")])
        self.divisor, symbol = max((u for u in units if u[0] <= largest), default=units[0])
        text = f"{title} ({symbol})" if title and symbol else title or symbol
        self.title = _label(text)
        self.layout = _titled(text)

    def scale(self, values: Sequence[Any]) -> list[float | None]:
        return [value / self.divisor if is_known(value) else None for value in values]


def _label(text: str) -> str:
    # plotly reads a subset of HTML in every label, links included.
    return escape(visible(text), quote=False)


def _titled(text: str) -> Figure:
    return {"title": {"text": _label(text), "standoff": 8}}


def chart_data(chart: Chart, places: Places | None = None) -> Figure | None:
    """The figure, or None if there is no value to draw."""
    if chart.kind == "track":
        return None
    plot = _Plot(chart, places or Places(None))
    if not plot.series:
        return None
    draw = {"heat": plot.heat, "bars": plot.bars, "columns": plot.bars}.get(chart.kind, plot.curves)
    figure = {"kind": chart.kind, "title": visible(chart.title), **draw()}
    figure["caption"] = " ".join(filter(None, [chart.caption, figure.pop("note", None)]))
    figure["layout"].setdefault("height", _HEIGHT)
    figure["layout"]["showlegend"] = chart.kind != "heat" and (
        len(figure["data"]) > 1 or chart.series is not None
    )
    return figure


class _Plot:
    def __init__(self, chart: Chart, places: Places) -> None:
        self.chart, self.places = chart, places
        self.values = chart.table.values
        self.columns = {column.key: column for column in chart.table.columns}
        self.x = self.columns[chart.x]
        self.series = [series for series in self._all_series() if series.rows]
        self.is_thinned = sum(len(series.rows) for series in self.series) > _MOST_POINTS
        self.is_thinned &= chart.kind in ("dots", "points", "columns")
        if self.is_thinned:
            self.series = [self._thinned(series) for series in self.series]
        first = self.columns[chart.y[0]]
        self.y_axis = _Axis(
            first.title if len(chart.y) == 1 else _QUANTITIES.get(first.unit, ""),
            first.unit,
            [value for key in chart.y for value in self.values[key]],
        )

    def _all_series(self) -> Iterator[_Series]:
        for key in self.chart.y:
            pairs = enumerate(zip(self.values[self.x.key], self.values[key], strict=True))
            rows = [row for row, (x, y) in pairs if is_known(x) and is_known(y)]
            if self.chart.series is None:
                yield _Series(self.columns[key].title, self.columns[key], rows)
                continue
            groups: dict[str, list[int]] = {}
            for row in rows:
                groups.setdefault(self._formatted(self.chart.series, row), []).append(row)
            yield from (_Series(name, self.columns[key], rows) for name, rows in groups.items())

    def _thinned(self, series: _Series) -> _Series:
        """The highest and the lowest of each run of rows. Stacked columns keep the same rows."""
        keys = self.chart.y if self.chart.kind == "columns" else [series.column.key]
        size = 2 * len(series.rows) * len(self.series) // _MOST_POINTS + 1
        runs = (series.rows[first : first + size] for first in range(0, len(series.rows), size))

        def height(row: int) -> float:
            return float(sum(self.values[key][row] or 0 for key in keys))

        rows = {pick(run, key=height) for run in runs for pick in (min, max)}
        return series._replace(rows=sorted(rows))

    def _formatted(self, key: str, row: int) -> str:
        return page_cell(self.values[key][row], self.columns[key])

    def _hover(self, series: _Series, row: int) -> str:
        keys = [self.x.key, self.chart.series, series.column.key, *self.chart.details]
        return "<br>".join(
            _label(f"{column.title}: {shorten(self._formatted(key, row), column.unit, 70)}")
            for key in keys
            if key and (column := self.columns[key]) and is_known(self.values[key][row])
        )

    def _trace(self, series: _Series) -> Figure:
        return {
            "name": _label(series.name),
            "hovertext": [self._hover(series, row) for row in series.rows],
            "hoverinfo": "text",
            "customdata": self._targets(series.rows),
        }

    def _targets(self, rows: list[int]) -> list[Target | None] | None:
        table = self.chart.table
        values = {
            key: [self.values[key][row] for row in rows] for key in place_keys(table).values()
        }
        places = [table.places[row] for row in rows] if table.places else ()
        return self.places.of_rows(replace(table, values=values, places=places))

    def _whiskers(self, series: _Series, axis: str) -> Figure:
        if self.chart.interval is None:
            return {}
        low, high = (
            self.y_axis.scale([self.values[key][row] for row in series.rows])
            for key in self.chart.interval
        )
        heights = self._heights(series)
        below, above = (
            [
                abs(end - (at or 0)) if end is not None else None
                for end, at in zip(ends, heights, strict=True)
            ]
            for ends in (low, high)
        )
        return {f"error_{axis}": {"symmetric": False, "array": above, "arrayminus": below}}

    def _baseline(self, axis: str) -> Figure:
        [at] = self.y_axis.scale([self.chart.baseline])
        if at is None:
            return {}
        other = "x" if axis == "y" else "y"
        ends = {f"{axis}0": at, f"{axis}1": at, f"{other}0": 0, f"{other}1": 1}
        return {"shapes": [{"type": "line", f"{other}ref": "paper", **ends}]}

    def _heights(self, series: _Series) -> list[float | None]:
        return self.y_axis.scale([self.values[series.column.key][row] for row in series.rows])

    def _categories(self) -> dict[str, str]:
        """The label of each distinct ``x``, in the table's order."""
        rows = sorted({row for series in self.series for row in series.rows})
        names = list(dict.fromkeys(self._formatted(self.x.key, row) for row in rows))
        labels = dict(zip(names, shorten_all(names, self.x.unit, _LONGEST_LABEL), strict=True))
        labels = {name: _label(label) for name, label in labels.items()}
        for value, words in self.chart.marks.items():
            if (name := page_cell(value, self.x)) in labels:
                labels[name] = f"<b>{_label(words)}: {labels[name]}</b>"
        return labels

    def _category_axis(self, labels: list[str]) -> Figure:
        axis: Figure = {"type": "category", "categoryarray": labels, "showgrid": False}
        # Left to itself, plotly skips names, and slowly measures every label of a long run.
        every = math.ceil(len(labels) / _MOST_CATEGORY_TICKS)
        marked = [at for at, label in enumerate(labels) if label.startswith("<b>")]
        clear = (
            at for at in range(0, len(labels), every) if all(abs(at - m) >= every for m in marked)
        )
        ticks = sorted([*marked, *clear])
        axis |= {"tickvals": ticks, "ticktext": [labels[at] for at in ticks]}
        if self.x.unit not in TEXT_UNITS:
            axis |= _titled(self.x.title)
        return axis

    def bars(self) -> Figure:
        lying = self.chart.kind == "bars"
        along, across = "yx" if lying else "xy"
        every = self._categories()
        labels = dict(list(every.items())[: _MOST_BARS if lying else None])
        data: list[Figure] = []
        for whole in self.series:
            rows = [row for row in whole.rows if self._formatted(self.x.key, row) in labels]
            series = whole._replace(rows=rows)
            trace: Figure = self._trace(series) | {
                "type": "bar",
                "orientation": "h" if lying else "v",
                along: [labels[self._formatted(self.x.key, row)] for row in rows],
                across: self._heights(series),
            }
            trace |= self._whiskers(series, across)
            [base] = self.y_axis.scale([self.chart.baseline if lying else None])
            if base is not None:
                trace |= {"base": base, across: [length - base for length in trace[across]]}
            # Rows with the same label lie on each other, and so would their texts.
            distinct = len(set(trace[along])) == len(rows)
            has_room = lying or (len(self.series) == 1 and len(labels) <= _MOST_TEXTS)
            if distinct and has_room and not self.chart.interval:
                trace["text"] = [self._formatted(series.column.key, row) for row in rows]
                trace |= {"textposition": "outside", "constraintext": "none", "cliponaxis": False}
            if lying and series.column.signed and len(self.series) == 1:
                trace["meta"] = "changes"
            data.append(trace)
        # Where each label has one bar, series only choose its colour.
        side_by_side = lying and sum(len(trace[along]) for trace in data) > len(labels)
        layout: Figure = {
            **self._baseline(across),
            "barmode": "group" if side_by_side else "overlay" if lying else "relative",
            f"{along}axis": self._category_axis(list(labels.values())),
            f"{across}axis": self.y_axis.layout,
        }
        if lying:
            layout["yaxis"]["autorange"] = "reversed"
            if not side_by_side:
                layout["annotations"] = _move_texts_right(data, list(labels.values()))
            needed = 110 + max(28, 20 * len(self.series) * side_by_side) * len(labels)
            layout["height"] = needed if len(labels) < 3 else max(needed, _HEIGHT)
        elif len(labels) < 4:
            layout["xaxis"]["range"] = [len(labels) / 2 - 2.5, len(labels) / 2 + 1.5]
        note = f"The first {len(labels)} of {len(every):,}." if labels != every else None
        return {"data": data, "layout": layout, "note": _THINNED if self.is_thinned else note}

    def heat(self) -> Figure:
        labels = self._categories()
        position = {name: index for index, name in enumerate(labels)}
        heights: list[list[float | None]] = [[None] * len(self.series) for _ in labels]
        texts = [[""] * len(self.series) for _ in labels]
        hovers = [[""] * len(self.series) for _ in labels]
        for across, series in enumerate(self.series):
            for row, height in zip(series.rows, self._heights(series), strict=True):
                down = position[self._formatted(self.x.key, row)]
                heights[down][across] = height
                texts[down][across] = self._formatted(series.column.key, row)
                hovers[down][across] = self._hover(series, row)
        trace = {
            "type": "heatmap",
            "x": [_label(series.name) for series in self.series],
            "y": list(labels.values()),
            "z": heights,
            "hovertext": hovers,
            "hoverinfo": "text",
            "hoverongaps": False,
            "zmin": min(0, *(height or 0 for row in heights for height in row)),
            "zmax": max(0, *(height or 0 for row in heights for height in row)) or 1,
            "xgap": 2,
            "ygap": 2,
            "colorbar": {"thickness": 12, "outlinewidth": 0, "title": {"text": self.y_axis.title}},
        }
        if len(self.series) <= 10 and len(labels) <= 24:
            trace |= {"text": texts, "texttemplate": "%{text}"}
        title = self.columns[self.chart.series].title if self.chart.series else ""
        layout = {
            "xaxis": {"type": "category", "showgrid": False, **_titled(title)},
            "yaxis": self._category_axis(list(labels.values())) | {"autorange": "reversed"},
            "height": min(110 + 28 * max(len(labels), 3), 720),
            "shapes": [
                {"type": "rect", "xref": "paper", "x0": 0, "x1": 1, "y0": at - 0.5, "y1": at + 0.5}
                for value in self.chart.marks
                if (at := position.get(page_cell(value, self.x))) is not None
            ],
        }
        return {"data": [trace], "layout": layout}

    def curves(self) -> Figure:
        x_axis = _Axis(self.x.title, self.x.unit, self.values[self.x.key])
        if self.x.unit is Unit.INDEX:
            known = list(filter(is_known, self.values[self.x.key]))
            if max(known) - min(known) < 10:
                x_axis.layout["dtick"] = 1
        is_level = self.chart.kind == "levels"
        style: Figure = {"mode": "lines", "line": {"shape": "hv"}}
        if not is_level or self.x.unit is Unit.INDEX:
            style = {"mode": "lines+markers" if is_level else "markers"}
        data: list[Figure] = [
            self._trace(series)
            | style
            | self._whiskers(series, "y")
            | {
                "type": "scatter",
                "x": x_axis.scale([self.values[self.x.key][row] for row in series.rows]),
                "y": self._heights(series),
            }
            for series in self.series
        ]
        data += [
            {
                "type": "scatter",
                "mode": "lines",
                "name": _label(guide.name),
                "x": x_axis.scale(guide.x),
                "y": self.y_axis.scale(guide.y),
                "line": {"dash": "dash", "width": 1.5},
                "hoverinfo": "skip",
            }
            for guide in self.chart.guides
        ]
        is_points = self.chart.kind == "points"
        heights = sorted(height for trace in data for height in trace["y"])
        # One value far above the rest, such as a run's first step, would flatten them.
        has_outlier = heights[0] > 0 and heights[-1] > _OUTLIER * heights[len(heights) // 2]
        is_log = is_points or (has_outlier and not is_level)
        layout = {
            **self._baseline("y"),
            "xaxis": x_axis.layout | (_logarithmic(data, "x") if is_points else {}),
            "yaxis": self.y_axis.layout
            | (_logarithmic(data, "y") if is_log else {"rangemode": "tozero"}),
            "height": _HEIGHT + (100 if is_points else 20),
            "annotations": list(self._annotations(x_axis, is_points, is_log)),
        }
        notes = [_THINNED] * self.is_thinned + [_LOGARITHMIC] * (is_log and not is_points)
        return {"data": data, "layout": layout, "note": " ".join(notes)}

    def _annotations(self, x_axis: _Axis, *is_log: bool) -> Iterator[Figure]:
        """Each mark, at the highest value of the first ``y`` column that has its ``x``.

        Without one, it is on the first guide.
        """
        xs = self.values[self.x.key]
        highest: dict[Any, float] = {}
        for series in (each for each in self.series if each.column.key == self.chart.y[0]):
            for row, height in zip(series.rows, self._heights(series), strict=True):
                if xs[row] in self.chart.marks and height is not None:
                    highest[xs[row]] = max(height, highest.get(xs[row], height))
        for guide in self.chart.guides[:1]:
            points = zip(guide.x, self.y_axis.scale(guide.y), strict=True)
            highest = {at: y for at, y in points if y and at in self.chart.marks} | highest
        for at, height in highest.items():
            point = at / x_axis.divisor, height
            x, y = (
                math.log10(v) if log and v > 0 else v for v, log in zip(point, is_log, strict=True)
            )
            yield {"x": x, "y": y, "text": _label(self.chart.marks[at])}


def _move_texts_right(data: list[Figure], labels: list[str]) -> list[Figure]:
    """Put the texts of bars that point left at their other end, where they cover no name."""
    moved = []
    for trace in data:
        for at, text in enumerate(trace.get("text", ())):
            if trace["x"][at] < 0:
                place = {"x": trace.get("base", 0), "y": labels.index(trace["y"][at])}
                moved.append({**place, "text": text, "xanchor": "left", "showarrow": False})
                trace["text"][at] = ""
    return moved


def _logarithmic(data: list[Figure], axis: str) -> Figure:
    """A logarithmic axis, with margins so that a few similar values do not look far apart."""
    powers = [math.log10(value) for trace in data for value in trace[axis] if value > 0] or [0]
    ends = [min(powers) - 0.4, max(powers) + 0.4]
    # D2 is plotly's word for ticks at 1, 2 and 5.
    step = "D2" if ends[1] - ends[0] < 4 else 1
    return {"type": "log", "range": ends, "dtick": step, "minorloglabels": "complete"}
