"""``opscope check``: rehearse a script for a device that this machine lacks."""

import argparse
import importlib.util
import sys
import tempfile
from pathlib import Path

import msgspec

from opscope.capture.launch.launcher import add_command_arguments, command_from, exit_like, launch
from opscope.cli.arguments import or_all, whole_number
from opscope.cli.check_report import check_report
from opscope.cli.output import add_report_options, emit, refuse_to_replace_input
from opscope.model.errors import require
from opscope.model.faults import Rehearsed

_STATUS = {"passed": 0, "failed": 1, "crashed": 1, "incomplete": 2}
_CTRL_C = -2
# Set before the script starts, since it may import transformers before torch.
_ENVIRONMENT = {"USE_HUB_KERNELS": "NO"}


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    parser.usage = "%(prog)s --device D [options] (SCRIPT [ARGS] | -m MODULE [ARGS] | -- COMMAND)"
    parser.add_argument(
        "--device",
        required=True,
        type=lambda text: text.partition(":")[0],
        choices=("xpu", "cuda", "mps", "cpu"),
        metavar="D",
        help="the only device that the script will find: xpu, cuda, mps or cpu",
    )
    parser.add_argument(
        "--steps",
        type=or_all(whole_number(1), None),
        default=5,
        metavar="N",
        help="stop the script if it goes past this many steps, or 'all' (default: 5)",
    )
    add_report_options(parser)
    add_command_arguments(parser)


def execute(args: argparse.Namespace) -> int:
    """Rehearse the script, and report on stderr."""
    command = command_from(args)
    if args.output:
        refuse_to_replace_input(Path(args.output), args)
    # Only the script's processes need torch, and importing it here would double the wait.
    if command[0] == sys.executable and importlib.util.find_spec("torch") is None:
        require("torch", "opscope check")
    with tempfile.TemporaryDirectory(prefix="opscope-check-") as folder:
        status = launch(
            command,
            entry="opscope.capture.script.check:begin",
            settings={"device": args.device, "steps": args.steps, "folder": folder},
            environment=_ENVIRONMENT,
        )
        processes = [
            msgspec.json.decode(path.read_bytes(), type=Rehearsed)
            for path in sorted(Path(folder).glob("*.json"))
        ]
    report = check_report(processes, device=args.device, exit_status=status)
    emit(report, args, sys.stderr)
    return exit_like(status) if status == _CTRL_C else _STATUS[report.totals["verdict"]]
