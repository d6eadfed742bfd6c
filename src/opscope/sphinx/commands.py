"""A command's report without the printing. Its own parser reads the options, so they are alike."""

import argparse
import importlib
from collections.abc import Mapping, Sequence
from typing import NoReturn

import opscope
from opscope.cli.flops import peak_arguments
from opscope.cli.traces import filters
from opscope.model.errors import UsageError
from opscope.model.report import Report

# For the analyses of one trace: the flags that each takes as keywords of the same name.
_KEYWORDS = {
    "ops": ("by", "sort", "stack_depth"),
    "summary": (),
    "modules": ("depth", "fold"),
    "lines": ("sort",),
    "memory": ("by",),
    "idle": (),
    "flops": (),
}
COMMANDS = (*_KEYWORDS, "diff", "ranks")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See: {self.prog} --help")


def parse(
    command: str, paths: Sequence[str], flags: Mapping[str, Sequence[str] | None]
) -> argparse.Namespace:
    """Read each flag's values, or None for a switch, as the command line would."""
    parser = _Parser(prog=f"opscope {command}", allow_abbrev=False)
    importlib.import_module(f"opscope.cli.{command}").configure(parser)
    words = []
    for flag, values in flags.items():
        words += [f"--{flag}"] if values is None else [f"--{flag}={value}" for value in values]
    return parser.parse_args([*paths, *words])


def analyse(command: str, args: argparse.Namespace) -> Report:
    """What the command would print."""
    narrow, cache = filters(args), not args.no_cache
    report: Report
    if command == "diff":
        if len(args.paths) != 2:
            raise UsageError("diff needs two paths. For several runs a side, name their folders.")
        report = opscope.diff(*args.paths, rank=args.rank, narrow=narrow, cache=cache)
    elif command == "ranks":
        report = opscope.ranks(args.trace, narrow=narrow, cache=cache)
    else:
        trace = opscope.load(args.trace, rank=args.rank, cache=cache).narrow(**narrow)
        keywords = {name: getattr(args, name) for name in _KEYWORDS[command]}
        if command == "flops":
            keywords = peak_arguments(args)
        report = getattr(opscope, command)(trace, **keywords)
    return report if args.table is None else report.only(args.table)
