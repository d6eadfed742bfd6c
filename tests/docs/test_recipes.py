"""The machinery that runs the recipes. ``make docs`` runs the recipes themselves."""

import pytest

from tests.support.sphinx import DOCS, build

PROSE = "# %% [markdown]\n# # Title\n#\n# Some *prose*.\n\n"


@pytest.fixture
def build_recipe(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(DOCS / "_extensions")

    def build_recipe(name, script):
        source, examples = tmp_path / "docs", tmp_path / "examples"
        source.mkdir()
        examples.mkdir()
        (source / "index.rst").write_text(".. toctree::\n   :glob:\n\n   recipes/*/index\n")
        (examples / name).write_text(script)
        settings = {"extensions": ["myst_parser", "recipes"], "recipes_folder": str(examples)}
        return build(source, tmp_path / "out", "dummy", **settings)

    return build_recipe


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("sum.py", ["n = 40", "import sys; print(n + sys._getframe().f_lineno, file=sys.stderr)"]),
        ("sum.sh", ["n=40", "echo $((n + LINENO)) >&2"]),
    ],
)
def test_output_follows_its_cell_and_lines_keep_their_numbers(build_recipe, name, cells):
    built = build_recipe(name, PROSE + "".join(f"# %%\n{cell}\n" for cell in cells))
    assert (built.status, built.problems) == (0, "")
    blocks = [block.astext().strip() for block in built.tree("recipes/sum/index")[0]]
    assert blocks[:5] == ["Title", "Some prose.", *cells, "49"]


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        ("# %%\nassert 1 > 2\n", "ended with status 1"),
        ("# %%\nraise SystemExit(0)\n", "stopped before its last cell ended"),
        ("print('in no cell')\n", "has no code to run"),
    ],
)
def test_a_recipe_that_fails_or_does_not_run_fails_the_build(build_recipe, cells, words):
    built = build_recipe("broken.py", PROSE + cells)
    assert built.status == 1
    assert f"broken.py {words}" in built.problems
