"""``opscope tune``: try changes on an unmodified script, and keep what is faster."""

from __future__ import annotations

import argparse
import signal
import threading

from opscope.capture.launch.launcher import add_command_arguments, command_from, exit_like
from opscope.capture.options import StepOn
from opscope.cli.arguments import number
from opscope.cli.output import add_report_options, emit, print_message, refuse_to_replace_input
from opscope.cli.run import add_step_options
from opscope.cli.tune_report import tune_report
from opscope.tuning.changes import CHANGES, parse_changes
from opscope.tuning.protection import landlock
from opscope.tuning.runs import Script
from opscope.tuning.search import Search
from opscope.tuning.trials import add_trial_options


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.usage = "%(prog)s [options] (SCRIPT [ARGS] | -m MODULE [ARGS] | -- COMMAND)"
    parser.add_argument(
        "--budget",
        type=number(lambda seconds: seconds > 0, "a number of seconds above 0"),
        default=600.0,
        metavar="SECONDS",
        help="report what has been found after this long (default: 600)",
    )
    parser.add_argument(
        "--only",
        metavar="CHANGE,...",
        help=f"try no others; one with a value, as in workers=4, is always tried. "
        f"The changes: {', '.join(CHANGES)}",
    )
    parser.add_argument(
        "--full-precision", action="store_true", help="try no change that lowers precision"
    )
    add_trial_options(parser)
    add_step_options(parser)
    add_report_options(parser)
    add_command_arguments(parser)


def execute(args: argparse.Namespace) -> int:
    """Search, and report on stdout however the search ends."""
    script = Script(
        command_from(args), StepOn.parse(args.step_on), args.step_every, args.allow_writes
    )
    only = None if args.only is None else parse_changes(args.only, need_values=False)
    refuse_to_replace_input(args.output, args)
    if threading.current_thread() is threading.main_thread():
        # A scheduler's notice also ends the trial, frees its scratch space and gets a report.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    search = Search(
        script, args.budget, lambda text: print_message(f"[{search.seconds:3.0f} s] {text}")
    )
    if not landlock.is_available():
        print_message("here, trials are kept only from files that Python and torch write")
    search.run(only, full_precision=args.full_precision)
    emit(tune_report(search, _as_typed(args), _lasting_flags(args)), args)
    return exit_like(-signal.SIGINT) if search.cut_short == "interrupted" else 0


def _lasting_flags(args: argparse.Namespace) -> list[str]:
    flags = [word for place in args.allow_writes for word in ("--allow-writes", place)]
    if args.step_on != "auto":
        flags += ["--step-on", args.step_on]
    if args.step_every != 1:
        flags += ["--step-every", str(args.step_every)]
    return flags


def _as_typed(args: argparse.Namespace) -> list[str]:
    return [*filter(None, [args.python_flag]), *args.script]
