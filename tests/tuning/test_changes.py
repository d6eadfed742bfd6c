import pytest

from opscope.model.errors import UsageError
from opscope.tuning.changes import CHANGES, check_compatible, parse_changes
from opscope.tuning.profile import within
from opscope.tuning.records import Optimizer, Plan
from tests.tuning.support import loader, model, profile

AMPERE = {"device": "cuda", "features": ["bfloat16", "float16", "tf32", "cudnn"]}
FUSED = [Optimizer(kind="Adam", built=[], options={"fused": True, "foreach": None})]


@pytest.mark.parametrize(
    ("name", "promising", "hopeless", "reason"),
    [
        ("bfloat16", {}, {"features": []}, "no fast bfloat16"),
        ("bfloat16", {}, {"autocast": "bfloat16"}, "already"),
        ("no_autocast", {"autocast": "float16"}, {"autocast": "bfloat16"}, "has fast bfloat16"),
        ("no_autocast", {"autocast": "bfloat16", "features": []}, {}, "already"),
        ("bfloat16", {"shares": None}, {"shares": (0, 0.01, 0)}, "take 1%"),
        ("float16", {"features": ["float16"]}, AMPERE, "bfloat16 is safer"),
        ("tf32", AMPERE, {**AMPERE, "uses_tf32": True}, "already"),
        ("cudnn_benchmark", AMPERE, {}, "no cuDNN"),
        ("channels_last", {}, {"models": [model(channels_first=False)]}, "already"),
        ("channels_last", {}, {"models": [model(channels_first=None)]}, "no 2D"),
        ("compile", {}, {"compiles": True}, "already"),
        ("fused_optimizer", {}, {"optimizers": FUSED}, "already"),
        ("foreach_optimizer", {}, AMPERE, "already"),
        ("no_grad", {"trains": False, "models": [model(keeps_graph=True)]}, {}, "trains"),
        ("no_anomaly_detection", {"anomaly": []}, {}, "already"),
        ("pin_memory", {**AMPERE, "loaders": [loader()]}, {"loaders": [loader()]}, "No batch"),
        (
            "workers",
            {"fetch_ms": 8, "loaders": [loader()]},
            {"fetch_ms": 8, "loaders": [loader(iterable=True)]},
            "repeat",
        ),
        (
            "workers",
            {"fetch_ms": 200, "loaders": [loader(workers=2)]},
            {"fetch_ms": 4, "loaders": [loader(workers=2)]},
            "keep up",
        ),
        (
            "persistent_workers",
            {"loaders": [loader(workers=2, batches=8)]},
            {"loaders": [loader(workers=2)]},
            "longer than a trial",
        ),
    ],
)
def test_a_change_is_skipped_with_its_reason(name, promising, hopeless, reason):
    assert CHANGES[name].obstacle(profile(**promising)) is None
    assert reason in CHANGES[name].obstacle(profile(**hopeless))


def test_spellings():
    assert parse_changes("bf16, channels-last,workers=4,bf16") == [
        "bfloat16",
        "channels_last",
        "workers=4",
    ]
    assert parse_changes("threads", need_values=False) == ["threads"]


@pytest.mark.parametrize(
    "text", ["", "fast", "workers", "threads=0", "workers=-1", "compile=x", "tf32=1", "bf16,fp16"]
)
def test_a_bad_list_is_refused(text):
    with pytest.raises(UsageError):
        check_compatible(parse_changes(text))


def test_timing_begins_once_the_queue_is_used_up_and_covers_whole_bursts():
    plan = profile(fetch_ms=4, loaders=[loader(workers=4, prefetch=3)]).plan(4)
    assert plan.warmup > 12
    assert plan.block == 4


@pytest.mark.parametrize("steps", range(5, 60, 6))
def test_a_plan_fits_a_short_script(steps):
    plan = within(Plan(warmup=19, block=8, blocks=4), steps)
    assert plan.steps <= steps
    assert plan.warmup >= 2
    assert plan.blocks >= 3


SOURCE = """\
def build():
    return Net(
        width=3)
net, data = build(), load()
other: Net = build(
).to(device)
for batch in data:
    loss = criterion(
        net(batch))
trainer = pl.Trainer(max_epochs=1)
net = build(); optimizer = SGD()
"""


@pytest.mark.parametrize(
    ("name", "built_at", "framework", "expected"),
    [
        ("compile", 4, None, ("add_after", "net.compile()", 4)),
        ("compile", 5, None, ("add_after", "other.compile()", 6)),
        ("compile", 7, None, ("add_after", "net.compile()", None)),
        ("compile", 11, None, ("add_after", "net.compile()", 11)),
        ("no_grad", 4, None, ("wrap", "with torch.no_grad():", 8)),
        ("bfloat16", 4, "lightning", ("set_argument", 'precision="bf16-mixed"', 10)),
        ("bfloat16", 4, "transformers", ("set_argument", "bf16=True", None)),
    ],
)
def test_an_edit_has_its_place(tmp_path, name, built_at, framework, expected):
    (path := tmp_path / "train.py").write_text(SOURCE)
    file = str(path)
    found = model(built=[(file, 2), (file, built_at)], called=[(file, 9)], names=["net"])
    (edit,) = CHANGES[name].edits(profile(models=[found], framework=framework), "")
    assert (edit.action, edit.code, edit.line) == expected


@pytest.mark.parametrize(
    ("source", "called_at"),
    [("trainer = Trainer(Net())\ntrainer.fit()", 2), ("history = train(\n    Net())", 1)],
)
def test_a_variable_that_holds_something_else_is_not_edited(tmp_path, source, called_at):
    (path := tmp_path / "train.py").write_text(source)
    places = {"built": [(str(path), 3 - called_at)], "called": [(str(path), called_at)]}
    found = model(**places, names=["net"], other_names=["trainer"])
    (edit,) = CHANGES["compile"].edits(profile(models=[found]), "")
    assert (edit.code, edit.line) == ("net.compile()", None)


def test_the_edit_for_a_fused_optimizer_turns_foreach_off():
    adam = Optimizer(kind="Adam", built=[], options={"fused": None, "foreach": True})
    (edit,) = CHANGES["fused_optimizer"].edits(profile(optimizers=[adam]), "")
    assert edit.code == "fused=True, foreach=False"
