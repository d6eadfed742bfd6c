import subprocess
import sys

import pytest
import torch

from opscope import OpscopeError
from opscope.bench import machine

CPU = torch.device("cpu")


def test_what_cannot_fit_is_refused():
    machine.check_fits(1 << 20, CPU, "")
    with pytest.raises(OpscopeError, match=r"1024\.00 TiB of memory on cpu.*Ask for less"):
        machine.check_fits(1 << 50, CPU, "Ask for less.")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_busy_neighbour_is_seen():
    spin = "import time\nwhile time.process_time() < 0.4: pass\nprint(flush=True)\ninput()"
    meter = machine.LoadMeter()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", spin], **pipes) as neighbour:
        neighbour.stdout.readline()
        percent = meter.percent()
        neighbour.communicate(b"\n")
    assert 0 < percent <= 100
