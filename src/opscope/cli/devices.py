"""``opscope devices``: what is here, and why the rest is missing."""

import argparse

from opscope.analyses.inventory import inventory_report
from opscope.cli.output import add_report_options, emit
from opscope.model.errors import require


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's options."""
    add_report_options(parser)


def execute(args: argparse.Namespace) -> int:
    """List the devices."""
    torch = require("torch", "opscope devices")
    from opscope.devices.inventory import describe_devices

    emit(inventory_report(describe_devices(), str(torch.__version__)), args)
    return 0
