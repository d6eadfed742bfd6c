"""``opscope idle``."""

import argparse

from opscope.cli.output import add_report_options, emit
from opscope.cli.traces import add_trace_options, load_trace


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    add_trace_options(parser)
    add_report_options(parser)


def execute(args: argparse.Namespace) -> int:
    """Print the report."""
    trace = load_trace(args)
    from opscope.analyses.idle import idle

    emit(idle(trace), args)
    return 0
