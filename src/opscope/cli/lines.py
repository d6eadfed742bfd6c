"""``opscope lines``."""

import argparse

from opscope.cli.output import add_report_options, emit
from opscope.cli.traces import add_trace_options, load_trace


def configure(parser: argparse.ArgumentParser) -> None:
    add_trace_options(parser)
    parser.add_argument(
        "--sort",
        choices=("time", "host", "device", "memory", "source"),
        default="time",
        help="the order of the lines (default: device time where there is any, else host time)",
    )
    add_report_options(parser)


def execute(args: argparse.Namespace) -> int:
    trace = load_trace(args)
    from opscope.analyses.lines import lines

    emit(lines(trace, sort=args.sort), args)
    return 0
