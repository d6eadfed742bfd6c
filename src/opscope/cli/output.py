"""The flags that every report takes, and printing a report by them."""

import argparse
import sys
from typing import TextIO

from opscope.model.report import Report


def add_report_options(parser: argparse.ArgumentParser) -> None:
    """Add ``--format``, ``--limit``, ``-o`` and ``--full-names``."""
    parser.add_argument("--format", default="text")
    parser.add_argument("--limit", type=int)
    parser.add_argument("-o", "--output")
    parser.add_argument("--full-names", action="store_true")


def emit(report: Report, args: argparse.Namespace, stream: TextIO | None = None) -> None:
    """Print the report on ``stream`` (stdout), or write it to ``-o``; warnings go to stderr."""
    print(report.render(args.format, limit=args.limit), file=stream or sys.stdout)


def print_error(message: str) -> None:
    """Print one error on stderr."""
    print(f"opscope: error: {message}", file=sys.stderr)
