"""Every command and flag, from the parser."""

import argparse
from collections import Counter

from opscope.cli.main import build_parser
from opscope.render.markup import Markdown

_escape = Markdown().prose
# A group of flags that this many commands have is described once.
_SHARED_BY = 3


def command_reference():
    """Markdown with a section for each command, then one for each group that many share."""
    parser = build_parser()
    [chooser] = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    commands = chooser.choices
    counts = Counter(group for command in commands.values() for group in _groups(command))
    shared = [group for group, count in counts.items() if group[0] and count >= _SHARED_BY]
    blocks = [_flag_list(flags) for _, flags in _groups(parser)]
    for name, command in commands.items():
        blocks += [f"## opscope {name}", _escape(command.description), _usage(command)]
        for group in _groups(command):
            title, flags = group
            if group in shared:
                names = ", ".join(f"`{name}`" for flag in flags for name in flag[0])
                blocks.append(f"[{title} flags](#{title.lower()}-flags): {names}")
            else:
                blocks += [f"**{_escape(title)}**" if title else "", _flag_list(flags)]
        blocks.append(_escape(command.epilog or ""))
    for title, flags in shared:
        blocks += [f"## {title} flags", _flag_list(flags)]
    return "\n\n".join(filter(None, blocks))


def _groups(parser):
    """Each group as (title, flags), and each flag as (names, value, help)."""
    for group in parser._action_groups:
        flags = tuple(_flag(action) for action in group._group_actions if _is_listed(action))
        is_default = group in (parser._positionals, parser._optionals)
        if flags:
            yield "" if is_default else group.title[0].upper() + group.title[1:], flags


def _is_listed(action):
    unlisted = (argparse._HelpAction, argparse._SubParsersAction)
    return action.help != argparse.SUPPRESS and not isinstance(action, unlisted)


def _flag(action):
    choices = "|".join(map(str, action.choices or ()))
    value = "" if action.nargs == 0 else action.metavar or choices or action.dest.upper()
    if not action.help:
        raise ValueError(f"{action.option_strings or action.dest} has no help text.")
    return tuple(action.option_strings), value, action.help % vars(action)


def _flag_list(flags):
    items = []
    for names, value, purpose in flags:
        term = f"{', '.join(names)} {value}".strip()
        items.append(f"`{term}`\n: {_escape(purpose)}")
    return "\n\n".join(items)


def _usage(command):
    if command.usage:
        return f"```text\n{command.usage % {'prog': command.prog}}\n```"
    words = [command.prog, "[options]"]
    for action in command._actions:
        if action.required or not action.option_strings:
            names, value, _ = _flag(action)
            words += [*names[-1:], value + ("..." if action.nargs == "+" else "")]
    return f"```text\n{' '.join(words)}\n```"
