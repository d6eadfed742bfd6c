import json

from opscope.capture.demo.resnet18 import ResNet18
from tests.support.commands import opscope


def test_the_model_is_resnet_18():
    assert sum(parameter.numel() for parameter in ResNet18().parameters()) == 11_689_512


def test_the_demo_prints_its_report_on_stdout(tmp_path):
    done = opscope("demo", "--steps", "1", "--format", "json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["totals"]["steps"] == 1
    assert "aten::convolution_backward" in done.stdout
    assert report["warnings"] == []
    assert len(list(tmp_path.glob("opscope-runs/*-resnet18/*.json.gz"))) == 1
