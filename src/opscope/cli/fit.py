"""``opscope fit``."""

import argparse
import re
import shlex
from pathlib import Path

from opscope.capture.launch.launcher import add_command_arguments, command_from
from opscope.capture.options import StepOn
from opscope.cli.arguments import byte_size, number, whole_number
from opscope.cli.fit_report import fit_report
from opscope.cli.output import add_report_options, emit, print_message, refuse_to_replace_input
from opscope.cli.run import add_step_options
from opscope.derived.caching_allocator import MODELLED_DEVICES
from opscope.model.errors import UsageError
from opscope.model.formatting import format_bytes
from opscope.tuning.fit.samples import PLACEHOLDER, Sample, Script
from opscope.tuning.fit.search import Search
from opscope.tuning.trials import add_trial_options

_EXAMPLE = "opscope fit --capacity 24GiB train.py --batch-size {}"
_LARGEST_START = 2**31


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --capacity SIZE [options] (SCRIPT | -m MODULE | -- COMMAND) ARGS"
    parser.epilog = f"Write {PLACEHOLDER} where the number goes: {_EXAMPLE}"
    parser.add_argument(
        "--capacity",
        type=byte_size,
        required=True,
        metavar="SIZE",
        help="the memory to fit in, as in 24GiB",
    )
    parser.add_argument(
        "--device",
        type=_device,
        metavar="D",
        help="add the allocator of cuda or xpu; trials run on D if it is here, else on the CPU",
    )
    parser.add_argument(
        "--multiple-of",
        type=whole_number(1, _LARGEST_START),
        default=1,
        metavar="N",
        help="try and answer only multiples of N",
    )
    parser.add_argument(
        "--start",
        type=whole_number(1, _LARGEST_START),
        metavar="N",
        help="the first number to try (default: 2, and 16 or 64 if the script fails with that)",
    )
    parser.add_argument(
        "--timeout",
        type=number(lambda seconds: seconds > 0, "a number of seconds"),
        default=1800,
        metavar="SECONDS",
        help="the longest that one trial may take (default: %(default)s)",
    )
    add_trial_options(parser)
    add_step_options(parser)
    add_report_options(parser)
    add_command_arguments(parser)


def _device(text: str) -> str:
    if not re.fullmatch(r"(cpu|cuda|xpu|mps)(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"expected cuda, xpu, mps or cpu, not {text!r}")
    return text


def execute(args: argparse.Namespace) -> int:
    """Run the trials, and print the answer."""
    command = command_from(args)
    if not any(PLACEHOLDER in word for word in command):
        raise UsageError(
            f"The command has no {PLACEHOLDER} to stand for the number. Run: {_EXAMPLE}"
        )
    if args.start and args.start % args.multiple_of:
        raise UsageError(f"--start {args.start} is no multiple of {args.multiple_of}. Change one.")
    if args.output:
        refuse_to_replace_input(Path(args.output), args)
    step_on = StepOn.parse(args.step_on)
    script = Script(command, args.device, step_on, args.timeout, args.allow_writes, args.step_every)

    def run(value: int) -> Sample:
        print_message(f"trying {value}")
        return script.sample(value)

    search = Search(
        run,
        args.capacity,
        step=args.multiple_of,
        with_allocator=(args.device or "").partition(":")[0] in MODELLED_DEVICES,
    )
    search.run(args.start)
    words = shlex.join(word for word in args.script if word != "--").replace("'{}'", PLACEHOLDER)
    title = f"What fits in {format_bytes(args.capacity)}: {words}"
    emit(fit_report(search, title, args.device), args)
    return 0
