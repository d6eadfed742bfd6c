"""Runs each recipe in ``examples/`` and writes its page, with the output below each cell.

A recipe is a Python or shell script in the percent format: ``# %%`` starts a cell of code, and
``# %% [markdown]`` a cell of prose in comments. It runs whole, in a process of its own, in the
folder of its page, so that the page's directives find the traces that it leaves there.
"""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from sphinx.util import logging

EXAMPLES = Path(__file__).parents[2] / "examples"

_LOGGER = logging.getLogger(__name__)
_CELL_START = re.compile(r"^# %%( \[markdown\])?\n", re.MULTILINE)
_SEPARATOR = "<<end of cell>>"
_LONGEST_RUN_S = 900
_EXAMPLE_LINK = re.compile(r"\]\(\.\./examples/(\w+)\.(?:py|sh)\)")


@dataclass(frozen=True)
class Language:
    """How to run and show the scripts of one extension."""

    lexer: str
    interpreter: str
    print_separator: str


_LANGUAGES = {
    ".py": Language("python", sys.executable, f'print("{_SEPARATOR}")'),
    ".sh": Language("bash", "bash", f'echo "{_SEPARATOR}"'),
}


class RecipeError(Exception):
    """A recipe failed, or did not reach its end."""


def find_recipes(examples):
    """The scripts at the top of the folder. Those further down are what they work on."""
    return sorted(path for path in examples.iterdir() if path.suffix in _LANGUAGES)


def build_page(recipe, folder):
    """Run the recipe in ``folder``, and write ``index.md`` there."""
    source = recipe.read_text(encoding="utf-8")
    _, *parts = _CELL_START.split(source)
    cells = list(zip(parts[::2], parts[1::2], strict=True))
    if all(is_prose for is_prose, _ in cells):
        raise RecipeError(f"{recipe.name} has no code to run. Start each cell with '# %%'.")
    outputs = _run(recipe, source, folder)
    blocks = []
    for (is_prose, text), output in zip(cells, outputs, strict=True):
        if is_prose:
            blocks.append(re.sub(r"(?m)^# ?", "", text).strip())
        else:
            blocks.append(f"````{_LANGUAGES[recipe.suffix].lexer}\n{text.strip()}\n````")
        if output.strip():
            blocks.append(f"````{{code-block}} text\n:class: output\n\n{output.rstrip()}\n````")
    blocks.append(f"This page is `examples/{recipe.name}`, with its output from this build.")
    (folder / "index.md").write_text("\n\n".join(blocks) + "\n", encoding="utf-8")


def _run(recipe, source, folder):
    """What each cell printed."""
    language = _LANGUAGES[recipe.suffix]
    shutil.copytree(recipe.parent, folder, ignore=shutil.ignore_patterns("*.md", "opscope-runs"))
    # Each separator takes the place of a comment, so reports keep the recipe's line numbers.
    separator = language.print_separator + "\n"
    (folder / recipe.name).write_text(_CELL_START.sub(separator, source) + separator, "utf-8")
    done = subprocess.run(
        [language.interpreter, recipe.name],
        cwd=folder,
        env=_environment(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=_LONGEST_RUN_S,
    )
    if done.returncode:
        raise RecipeError(f"{recipe.name} ended with status {done.returncode}:\n{done.stdout}")
    outputs = done.stdout.replace(f"{folder}{os.sep}", "").split(_SEPARATOR + "\n")[1:-1]
    if len(outputs) != len(_CELL_START.findall(source)):
        raise RecipeError(f"{recipe.name} stopped before its last cell ended:\n{done.stdout}")
    return outputs


def _environment():
    return {
        # On a shared machine, threads that wait for each other drown the effects that recipes show.
        "OMP_NUM_THREADS": "1",
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "COLUMNS": "100",
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
    }


def _build_pages(app):
    if not app.config.run_recipes:
        return
    pages = Path(app.srcdir) / "recipes"
    shutil.rmtree(pages, ignore_errors=True)
    for recipe in find_recipes(Path(app.config.recipes_folder)):
        _LOGGER.info("running %s", recipe.name)
        try:
            build_page(recipe, pages / recipe.stem)
        except (RecipeError, subprocess.TimeoutExpired) as error:
            _LOGGER.error("%s", error)
            app.statuscode = 1


def _link_to_pages(app, docname, source):
    """Plain Markdown links to the script, and the manual to its page."""
    source[0] = _EXAMPLE_LINK.sub(r"](/recipes/\1/index.md)", source[0])


def setup(app):
    """``-D run_recipes=0`` keeps the last build's pages, for work on the others."""
    app.add_config_value("run_recipes", True, "")
    app.add_config_value("recipes_folder", str(EXAMPLES), "")
    app.connect("builder-inited", _build_pages)
    app.connect("source-read", _link_to_pages)
    return {"parallel_read_safe": True}
