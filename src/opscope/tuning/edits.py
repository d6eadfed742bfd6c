"""The lines that make a change in the script's own source, and where they go."""

from __future__ import annotations

import ast
import re
import shlex
import tokenize
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Literal, NamedTuple

from opscope.tuning.profile import Profile
from opscope.tuning.records import Model, Stack

#: How the call that configures each framework's trainer is named, at its end.
_CONFIGURED_BY = {"transformers": ("TrainingArguments", "SFTConfig"), "lightning": ("Trainer",)}
_LIGHTNING_PRECISIONS = {"bfloat16": "bf16-mixed", "float16": "16-mixed"}
# Other objects have an autocast too, as Accelerator does, with no argument to switch it off.
_TORCHS_AUTOCAST = re.compile(r"(?:\btorch\.|\bamp\.|(?<![.\w]))autocast\(")
_SCALED_STEP = "scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()"


class Edit(NamedTuple):
    """One edit. It has no file if its place could not be found."""

    action: Literal["add_after", "wrap", "set_argument", "remove", "replace", "set_variables"]
    code: str
    #: The same for a person, up to the code.
    words: str
    file: str | None = None
    line: int | None = None


@cache
def _nodes(file: str) -> list[ast.AST]:
    try:
        with tokenize.open(file) as source:
            return list(ast.walk(ast.parse(source.read())))
    except (OSError, SyntaxError, ValueError):
        return []


def _statements_at(file: str, line: int) -> list[ast.stmt]:
    """The innermost statement around a line, or several if semicolons join them."""
    statements = (node for node in _nodes(file) if isinstance(node, ast.stmt))
    around = [each for each in statements if each.lineno <= line <= (each.end_lineno or 0)]
    # A walk goes from the outside in.
    return [each for each in around if not hasattr(each, "body")] or around[-1:]


def _first_line_with(word: str, file: str | None, line: int | None) -> str | None:
    """The first line of the statement at a place, if it holds the word."""
    statements = _statements_at(file, line) if file and line else []
    heads = (ast.unparse(statement).partition("\n")[0] for statement in statements)
    return next((head for head in heads if word in head), None)


def _assigned_names(statements: list[ast.stmt], model: Model) -> Iterator[str]:
    """The variables to which a line may assign a model that it builds."""
    for each in (each for each in statements if isinstance(each, ast.Assign | ast.AnnAssign)):
        target = each.targets[0] if isinstance(each, ast.Assign) else each.target
        if isinstance(target, ast.Tuple) or len(statements) > 1:
            names = map(ast.unparse, getattr(target, "elts", [target]))
            yield from (name for name in names if name in model.names)
        elif isinstance(each.value, ast.Call | ast.IfExp):
            name = ast.unparse(target)
            if name in model.names or name not in model.other_names:
                yield name


def _is_running(statements: list[ast.stmt], file: str, stack: Stack) -> bool:
    lines = [line for each, line in stack if each == file]
    return any(s.lineno <= line <= (s.end_lineno or 0) for s in statements for line in lines)


def _after_model(model: Model, code: str) -> Edit:
    """``code`` has ``{model}`` for the model's variable."""
    for file, line in model.built:
        statements = _statements_at(file, line)
        # As in history = train(Net()), which assigns only when the model's work is over.
        if len(statements) == 1 and _is_running(statements, file, model.called):
            break
        if name := next(_assigned_names(statements, model), None):
            text = code.replace("{model}", name)
            return Edit("add_after", text, "After this line, add", file, statements[-1].end_lineno)
    text = code.replace("{model}", next(iter(model.names), "model"))
    return Edit("add_after", text, f"Once the {model.kind} is built, and before the loop, add")


def _at(stack: Stack) -> tuple[str | None, int | None]:
    return stack[0] if stack else (None, None)


def _argument(callee: str, code: str, place: tuple[str | None, int | None]) -> Edit:
    return Edit("set_argument", code, f"In the call of {callee}, set", *place)


def _trainer_argument(profile: Profile, **by_framework: str) -> list[Edit]:
    """The edit for a script whose loop is a framework's, if it has an argument for the change."""
    framework = profile.survey.framework or ""
    if framework not in by_framework:
        return []
    names, code = _CONFIGURED_BY[framework], by_framework[framework]
    stacks = (stack for model in profile.survey.models for stack in (model.called, model.built))
    for file in dict.fromkeys(file for stack in stacks for file, _ in stack):
        for node in _nodes(file):
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(names):
                return [_argument(ast.unparse(node.func), code, (file, node.lineno))]
    return [_argument(names[0], code, (None, None))]


def setting(profile: Profile, code: str) -> list[Edit]:
    """A line that must come after the script's own settings, as its model does."""
    if not profile.survey.models:
        return [Edit("add_after", code, "Before the loop, add")]
    return [_after_model(profile.survey.models[0], code)]


def block(profile: Profile, manager: str, words: str = "") -> list[Edit]:
    """A ``with`` around each statement that calls a model."""
    edits = []
    for file, line in (model.called[0] for model in profile.survey.models if model.called):
        start = next((statement.lineno for statement in _statements_at(file, line)), line)
        edits.append(
            Edit("wrap", f"with {manager}:", f"Put this statement{words} under", file, start)
        )
    return edits or [Edit("wrap", f"with {manager}:", f"Put the model's call{words} under")]


def autocast(profile: Profile, dtype: str) -> list[Edit]:
    """Mixed precision, with loss scaling where the type needs it."""
    if by_trainer := _trainer_argument(
        profile,
        transformers="bf16=True" if dtype == "bfloat16" else "fp16=True",
        lightning=f'precision="{_LIGHTNING_PRECISIONS[dtype]}"',
    ):
        return by_trainer
    device, trains = profile.process.device, profile.process.trains
    words = ", and the loss," if trains else ""
    edits = block(profile, f'torch.autocast("{device}", dtype=torch.{dtype})', words)
    if dtype == "float16" and trains:
        edits += setting(profile, f'scaler = torch.amp.GradScaler("{device}")')
        edits.append(Edit("replace", _SCALED_STEP, "In place of backward() and step(), write"))
    return edits


def autocast_off(profile: Profile, _: str) -> list[Edit]:
    """Each block of the script's own, and the switch of a library that enters any other."""
    places = profile.survey.autocast_entered
    own = [
        _argument("autocast", "enabled=False", place)
        for place in places
        if place and _TORCHS_AUTOCAST.search(_first_line_with("autocast(", *place) or "")
    ]
    if len(own) == len(places):
        return own
    by_trainer = _trainer_argument(
        profile,
        transformers="bf16=False" if profile.survey.autocast == "bfloat16" else "fp16=False",
        lightning='precision="32-true"',
    )
    elsewhere = _argument("autocast, or the library's own switch for it", "enabled=False", _at([]))
    return own + (by_trainer or [elsewhere])


def channels_last(profile: Profile, _: str) -> list[Edit]:
    """Convolutions follow their weights' layout, so the inputs need no line."""
    models = (model for model in profile.survey.models if model.channels_first)
    return [_after_model(each, "{model}.to(memory_format=torch.channels_last)") for each in models]


def compiling(profile: Profile, mode: str) -> list[Edit]:
    """``Module.compile`` keeps a checkpoint's keys, but does nothing for torch's own classes."""
    argument = f'torch_compile_mode="{mode}"' if mode else "torch_compile=True"
    option = f'mode="{mode}"' if mode else ""
    in_place = f"{{model}}.compile({option})"
    wrapped = f"{{model}}.forward = torch.compile({{model}}.forward{option and ', '}{option})"
    return _trainer_argument(profile, transformers=argument) or [
        _after_model(model, wrapped if model.is_built_in else in_place)
        for model in profile.survey.models
    ]


def optimizer_argument(profile: Profile, option: str) -> list[Edit]:
    """An argument for each optimizer that has it."""
    able = [each for each in profile.survey.optimizers if option in each.options]
    if option == "fused" and [each.kind for each in able] == ["AdamW"]:
        by_trainer = _trainer_argument(profile, transformers='optim="adamw_torch_fused"')
        if by_trainer:
            return by_trainer
    rival = "foreach" if option == "fused" else "fused"  # torch refuses both at once.
    codes = (f"{option}=True" + f", {rival}=False" * bool(x.options.get(rival)) for x in able)
    return [_argument(x.kind, code, _at(x.built)) for x, code in zip(able, codes, strict=True)]


def loader_argument(profile: Profile, name: str, value: str) -> list[Edit]:
    """An argument for each loader that the steps use."""
    loaders = (x for x in profile.survey.loaders if not (x.iterable and name == "num_workers"))
    return _trainer_argument(profile, transformers=f"dataloader_{name}={value}") or [
        _argument("DataLoader", f"{name}={value}", _at(loader.built)) for loader in loaders
    ]


def anomaly_off(profile: Profile, _: str) -> list[Edit]:
    """Taking out the call that switches it on."""
    file, line = _at(profile.survey.anomaly or [])
    code = _first_line_with("anomaly", file, line)
    by_trainer = [] if code else _trainer_argument(profile, lightning="detect_anomaly=False")
    return by_trainer or [Edit("remove", code or "set_detect_anomaly(True)", "Remove", file, line)]


def variables(values: Mapping[str, str]) -> list[Edit]:
    """A change that no line of Python can make."""
    code = " ".join(f"{name}={shlex.quote(value)}" for name, value in values.items())
    return [Edit("set_variables", code, "Start the script with")]
