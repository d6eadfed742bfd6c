"""Real trials of real scripts."""

import shutil
import sys
from pathlib import Path

import pytest

from opscope.capture.options import StepOn
from opscope.tuning.changes import CHANGES
from opscope.tuning.numerics import compare
from opscope.tuning.runs import Script
from tests.support.profiled_scripts import LOOPBACK, torchrun, write_script

FRAMEWORKS = Path(__file__).parents[1] / "capture" / "frameworks"
SECONDS = 600


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def script_of(*command):
    return Script([str(word) for word in command], StepOn(), 1, [])


def test_dropout_and_augmentation_are_no_difference_but_a_lower_precision_is(tmp_path):
    code = """
        import random, torch
        from torch import nn
        class Images(torch.utils.data.Dataset):
            def __len__(self): return 64
            def __getitem__(self, index): return torch.randn(3, 8, 8) + random.random()
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Dropout(), nn.Tanh(), nn.Conv2d(8, 2, 3))
        for images in torch.utils.data.DataLoader(Images(), 4, shuffle=True):
            model.zero_grad()
            for half in images.chunk(2):
                output = model(half)
                (output + torch.randn_like(output)).square().mean().div(100).backward()
            print(output.detach().numpy().dtype)
            for weight in model.parameters():
                weight.data -= weight.grad
    """
    script = Script([sys.executable, str(write_script(tmp_path, code))], StepOn(), 2, [])
    plain = script.numbers((), SECONDS)

    def against_plain(*changes):
        return compare(plain, plain, plain, script.numbers(changes, SECONDS), lower_precision=False)

    layout = against_plain("channels_last", "workers=2")
    assert layout.passes
    assert layout.errors.keys() == {"outputs", "loss", "gradients", "updates"}
    assert max(layout.errors.values()) < 1e-4
    assert 1e-5 < against_plain("float16").errors["gradients"] < 0.01
    assert against_plain("bfloat16").verdict == "different"


def test_the_survey_has_autocasts_first_type_and_no_block_that_checkpointing_repeats(tmp_path):
    code = """
        import torch
        from torch.utils.checkpoint import checkpoint
        model, x = torch.nn.Linear(8, 1), torch.rand(8)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(9):
            with torch.autocast("cpu", torch.float16):
                loss = checkpoint(model, x, use_reentrant=False).sum()
            loss.backward()
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
                model(x)
            optimizer.step()
    """
    path = write_script(tmp_path, code)
    profile = script_of(sys.executable, path).profile(SECONDS)[0]
    blocks = [n for n, line in enumerate(path.read_text().splitlines(), 1) if "autocast" in line]
    assert [edit.line for edit in CHANGES["no_autocast"].edits(profile, "")] == blocks
    assert profile.survey.autocast == "float16"


def test_without_autocast_a_script_computes_what_its_edit_would(tmp_path):
    code = """
        import torch
        model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1)), torch.rand(8)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with torch.no_grad(), torch.autocast("cpu", None, True):
            model(x)
        for _ in range(9):
            with torch.autocast("cpu", torch.bfloat16, True):
                loss = model(x).square().sum()
            loss.backward()
            optimizer.step()
    """
    path = write_script(tmp_path, code)
    script = script_of(sys.executable, path)
    profile = script.profile(SECONDS)[0]
    edits = CHANGES["no_autocast"].edits(profile, "")
    # A trainer's switch would not reach the script's own blocks.
    profile.survey.framework = "lightning"
    assert (len(edits), CHANGES["no_autocast"].edits(profile, "")) == (2, edits)
    profile.survey.autocast_entered.append(None)  # As when the trainer enters one too.
    codes = [edit.code for edit in CHANGES["no_autocast"].edits(profile, "")]
    assert codes == ["enabled=False", "enabled=False", 'precision="32-true"']
    lines = path.read_text().splitlines()
    plain, changed = (script.numbers(changes, SECONDS) for changes in ((), ("no_autocast",)))
    for edit in edits:
        lines[edit.line - 1] = lines[edit.line - 1].replace("True", edit.code)
    path.write_text("\n".join(lines))
    edited = script.numbers((), SECONDS)
    assert compare(plain, plain, plain, changed, lower_precision=True).verdict == "close"
    assert compare(edited, edited, edited, changed, lower_precision=False).verdict == "identical"


def test_a_full_queue_is_no_gain(tmp_path):
    code = """
        import time, torch
        class Slow(torch.utils.data.Dataset):
            def __len__(self): return 9
            def __getitem__(self, index): return time.sleep(0.1) or torch.ones(2)
        model = torch.nn.Linear(2, 2)
        loader = torch.utils.data.DataLoader(Slow(), num_workers=2, prefetch_factor=8)
        for step, x in enumerate(loader):
            time.sleep(0 if step else 0.7)
            model(x).sum().backward()
    """
    script = script_of(sys.executable, write_script(tmp_path, code))
    profile, _ = script.profile(SECONDS)
    assert CHANGES["workers"].obstacle(profile) is None
    assert script.time(profile, (), SECONDS).wall.mean() >= 50e6
    assert script.length == 9


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_trainer_rotates_checkpoints_without_touching_the_users(tmp_path):
    pytest.importorskip("transformers")
    source = (FRAMEWORKS / "hugging_face.py").read_text()
    source = source.replace("save_steps=5,", "save_steps=1, save_total_limit=1,")
    path = write_script(tmp_path, source)
    for name in ("checkpoint-1", "checkpoint-900"):
        (tmp_path / "checkpoints" / name).mkdir(parents=True)
        (tmp_path / "checkpoints" / name / "model.safetensors").write_text("a week of training")
    before = files_in(tmp_path)
    profile, _ = script_of(sys.executable, path, "train").profile(SECONDS)
    assert files_in(tmp_path) == before
    assert profile.survey.batches_per_step == 2
    (edit,) = CHANGES["compile"].edits(profile, "")
    assert edit.code == "torch_compile=True"
    assert "TrainingArguments(" in source.splitlines()[edit.line - 1]


def test_lightning_saves_and_logs_without_touching_the_users_files(tmp_path):
    pytest.importorskip("lightning")
    source = (FRAMEWORKS / "with_lightning.py").read_text()
    keeper = (
        "lightning.pytorch.callbacks.ModelCheckpoint('.', every_n_train_steps=1, save_last=True)"
    )
    source = source.replace("max_epochs=2,", f"max_epochs=2, callbacks=[{keeper}],")
    path = write_script(tmp_path, source)
    shutil.copy(path, "last.ckpt")
    before = files_in(tmp_path)
    profile, _ = script_of(sys.executable, path).profile(SECONDS)
    assert files_in(tmp_path) == before
    (edit,) = CHANGES["compile"].edits(profile, "")
    assert edit.code == "self.layers.forward = torch.compile(self.layers.forward)"
    (edit,) = CHANGES["fused_optimizer"].edits(profile, "")
    assert "optim.Adam(" in source.splitlines()[edit.line - 1]


def test_ranks_are_found_under_torchrun(tmp_path, monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    code = """
        import torch
        torch.distributed.init_process_group("gloo")
        model = torch.nn.Linear(2, 2)
        while True:
            model(torch.ones(2)).sum().backward()
            torch.distributed.all_reduce(model.weight.grad)
    """
    profile, _ = script_of(*torchrun(), write_script(tmp_path, code)).profile(SECONDS)
    assert (profile.processes, profile.process.rank) == (2, 0)


def test_training_is_tuned_and_not_the_evaluation_before_it(tmp_path):
    code = """
        import time, torch
        model = torch.jit.script(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout()))
        for _ in range(30):
            model(torch.ones(2))
        while True:
            time.sleep(0.05)
            model(torch.ones(2)).sum().backward()
    """
    script = script_of(sys.executable, write_script(tmp_path, code))
    profile, _ = script.profile(SECONDS)
    assert CHANGES["inference_mode"].obstacle(profile) == "The script trains"
    assert script.time(profile, (), SECONDS).wall.min() >= 50e6
    assert len(script.numbers((), SECONDS)["gradients"]) == 2


def test_workers_that_repeat_a_data_sets_own_random_numbers_are_rejected(tmp_path):
    code = """
        import numpy, torch
        class Noisy(torch.utils.data.Dataset):
            generator = numpy.random.RandomState(0)
            def __len__(self): return 64
            def __getitem__(self, index): return torch.ones(4) + self.generator.normal() / 10
        model = torch.nn.Linear(4, 1)
        for batch in torch.utils.data.DataLoader(Noisy(), 4):
            model(batch).sum().backward()
            model.weight.data -= 0.01 * model.weight.grad
    """
    script = script_of(sys.executable, write_script(tmp_path, code))
    plain, new = (script.numbers(changes, SECONDS) for changes in [(), ("workers=2",)])
    agreement = compare(plain, plain, plain, new, lower_precision=False)
    assert agreement.verdict == "different"
    assert "other batches" in agreement.reason
