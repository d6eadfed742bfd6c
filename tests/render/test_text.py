import shlex
import subprocess
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from opscope.model.errors import UsageError
from opscope.model.report import Column, Finding, Report, Table, Unit
from tests.support.reports import (
    CALLS,
    HOSTILE_NAMES,
    NAME,
    REMARK,
    TIME,
    awkward_text,
    report_of,
    report_with_text_everywhere,
    table_of,
)

LONG = "void at::native::reduce_kernel<512, 1, at::native::MeanOps<float> >(" + "int, " * 50 + "x)"


@pytest.mark.parametrize("format", ["text", "markdown"])
def test_a_librarys_path_starts_at_its_package_unless_it_would_look_like_another(format):
    paths = ["/env/site-packages/lib/net.py", "/a/dist-packages/two.py", "/b/site-packages/two.py"]
    table = Table("t", "T", [Column("file", "File", "", Unit.PATH)], {"file": paths})
    report = Report("", tables=[table])
    shown = report.render(format)
    assert [path in shown for path in ("lib/net.py", *paths)] == [True, False, True, True]
    assert paths[0] in report.render(format, full_names=True)


@pytest.mark.parametrize("width", [20, 60, None])
def test_a_long_command_can_be_pasted(width):
    words = ["run", "-c", "print('it is')\nprint(2)", *["--name", "a  b", "/long" * 5] * 4]
    text = Report("", notes=[f"Run: opscope {shlex.join(words)}"]).render(width=width)
    command = text.partition("Run:\n")[2]
    script = f'opscope() {{ printf "%s|" "$@"; }}\n{command}'
    pasted = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True)
    assert pasted.stdout.split("|") == [*words, ""]
    assert max(map(len, command.splitlines())) <= max(width or 100, 31)


def test_layout():
    report = Report(
        "Profile",
        totals={CALLS: 1234, TIME: 2e6, REMARK: None},
        tables=[table_of(["aten::mm", "漢字", "left out"], default_limit=2), table_of([], "empty")],
        findings=[Finding("slow", "It is slow.", "Mend it.", 2500, "train.py", 7, "idle")],
        notes=["Five steps."],
    )
    assert report.render(width=80).splitlines() == [
        "Profile",
        "",
        "Calls  1,234    Self CPU  2.00 s",
        "",
        "Findings",
        "1. It is slow.",
        "   Mend it.",
        "   About 2.50 ms at stake; train.py:7; see opscope idle",
        "",
        "Ops",
        "Name      Calls  Self CPU  Self CPU memory",
        "────────  ─────  ────────  ───────────────",
        "aten::mm      1   1.50 ms         2.00 KiB",
        "漢字          2   3.00 ms         4.00 KiB",
        "1 more row not shown (--limit all shows every row).",
        "",
        "Five steps.",
    ]


@given(awkward_text, st.integers(1, 40), st.sampled_from([40, 80, 200]))
def test_any_text_fits_and_is_inert(text, repeats, width):
    for line in report_with_text_everywhere(text * repeats).render(width=width).split("\n"):
        assert line.isprintable()
        assert cell_len(line) <= width


@pytest.mark.parametrize("width", [80, 200])
def test_figures_stay_aligned_whatever_the_names(width):
    lines = report_of([*HOSTILE_NAMES, LONG]).render(width=width).split("\n")
    rows = [line for line in lines if line.endswith("KiB")]
    assert len(rows) == len(HOSTILE_NAMES) + 1
    assert len({cell_len(row) for row in rows}) == 1


def test_a_narrow_terminal_drops_optional_columns_and_names_them():
    text = report_of([LONG]).render(width=52)
    assert "KiB" not in text
    assert "MeanOps" in text
    assert "A wider terminal also shows: Self CPU memory." in text


def test_columns_that_must_stay_continue_below():
    columns = [replace(TIME, key=f"t{number}_us", title=f"T{number}") for number in range(20)]
    row = {"name": "op", **{column.key: 100.0 + n for n, column in enumerate(columns)}}
    text = Report("R", tables=[Table.from_rows("t", "T", [NAME, *columns], [row])]).render(width=80)
    assert max(map(len, text.split("\n"))) <= 80
    assert all(f"{100 + number}.00 us" in text for number in range(20))


def test_prose_is_wrapped_and_never_cut():
    words = [f"word{number}" for number in range(60)]
    table = Table.from_rows("t", "T", [CALLS, REMARK], [{"calls": 1, "remark": " ".join(words)}])
    text = Report("R", tables=[table]).render(width=60)
    assert text.split()[-60:] == words
    assert max(map(len, text.split("\n"))) <= 60


def test_full_names_stay_on_one_line_after_the_figures():
    assert report_of([LONG]).render(width=80, full_names=True).endswith(f"2.00 KiB  {LONG}")


def test_a_pipe_gets_every_column_and_columns_sets_a_width(monkeypatch, capsys):
    monkeypatch.delenv("COLUMNS", raising=False)
    assert "KiB" in repr(report_of([LONG]))
    monkeypatch.setenv("COLUMNS", "52")
    assert "KiB" not in repr(report_of([LONG]))


def test_a_tree_is_indented_even_when_its_names_are_shortened():
    lines = report_of(["a" * 90, "b" * 90], indent_by="calls").render(width=60).split("\n")
    assert lines[-2].startswith("  a")
    assert lines[-1].startswith("    b")


@pytest.mark.parametrize("options", [{"format": "yaml"}, {"limit": -1}])
def test_bad_options(options):
    with pytest.raises(UsageError):
        report_of(["a"]).render(**options)
