"""Whether the code on the stack is ready for the error that a real device would raise.

``try: x.cuda() / except: ...`` is a way to ask for a device, and portable. A ``try`` around a whole
program, or one that only reports the error, is not an answer to it.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from types import FrameType

from opscope.devices.callers import is_torch, is_users, source_tree

_MOST_STATEMENTS_IN_A_PROBE = 8
_TRAINING = {"backward", "step"}
_GIVING_UP = {"exit", "_exit", "quit", "abort"}
_MOVING = {"cpu", "to", "tolist", "device", "force"}


def handler_for(frame: FrameType | None, error: Exception, *, must_move: bool) -> str | None:
    """``user`` or ``library`` if a handler of theirs would recover from ``error``, else None.

    Args:
        frame: Where the error would be raised.
        error: The error.
        must_move: The user's handler counts only if it moves a tensor, as a retry would.
    """
    names = {cls.__name__ for cls in type(error).__mro__}
    reached_user = False
    while frame is not None:
        users = is_users(frame)
        reached_user = reached_user or users
        if users or not (reached_user or is_torch(frame)):
            for node in _enclosing(frame):
                body: list[ast.stmt] = getattr(node, "body", [])
                if users and not isinstance(node, ast.If | ast.With) and not _is_probe(body):
                    return None
                recovery = _recovery(node, names)
                if recovery is None or _gives_up(recovery):
                    continue
                if not users:
                    return "library"
                if _is_probe(body) and (not must_move or _words(recovery) & _MOVING):
                    return "user"
        frame = frame.f_back
    return None


def _enclosing(frame: FrameType) -> list[ast.AST]:
    """The blocks whose body holds the frame's line, innermost first, out to its function."""
    line = frame.f_lineno
    tree = source_tree(frame.f_code.co_filename)
    blocks = [
        node
        for node in (ast.walk(tree) if line else ())
        if isinstance(node, ast.Try | ast.With | ast.FunctionDef | ast.AsyncFunctionDef)
        and node.body[0].lineno <= line <= (node.body[-1].end_lineno or 0)
    ]
    found: list[ast.AST] = []
    for node in sorted(blocks, key=lambda block: -block.lineno):
        found.append(node)
        if not isinstance(node, ast.Try | ast.With):
            break
    return found


def _recovery(node: ast.AST, names: set[str]) -> list[ast.stmt] | None:
    """The statements that run if the block catches an exception of these classes."""
    if isinstance(node, ast.Try):
        for handler in node.handlers:
            if handler.type is None or _words([handler.type]) & names:
                return handler.body
    elif isinstance(node, ast.With):
        words = _words([item.context_expr for item in node.items])
        if "suppress" in words and words & names:
            return []
    return None


def _nodes(roots: Sequence[ast.AST]) -> Iterator[ast.AST]:
    for root in roots:
        yield from ast.walk(root)


def _words(roots: Sequence[ast.AST]) -> set[str]:
    fields = ("id", "attr", "arg")
    return {getattr(node, key) for node in _nodes(roots) for key in fields if hasattr(node, key)}


def _is_probe(body: list[ast.stmt]) -> bool:
    statements = [node for node in _nodes(body) if isinstance(node, ast.stmt)]
    return (
        len(statements) <= _MOST_STATEMENTS_IN_A_PROBE
        and not any(isinstance(node, ast.For | ast.While) for node in statements)
        and not _words(body) & _TRAINING
    )


def _gives_up(recovery: list[ast.stmt]) -> bool:
    raises = any(isinstance(node, ast.Raise) for node in _nodes(recovery))
    return raises or bool(_words(recovery) & _GIVING_UP)
