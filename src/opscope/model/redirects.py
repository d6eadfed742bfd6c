"""What retargeting changed in a script, as stored in ``run.json``."""

import msgspec


class Redirect(msgspec.Struct, kw_only=True):
    """One call, at one line, that was sent to another device than the script named."""

    #: As the script spells it, such as ``Tensor.cuda``.
    call: str
    file: str | None = None
    line: int | None = None
    count: int = 1
    #: ``same``, ``changed`` (it ran, but means something else) or ``unsupported`` (it raised).
    meaning: str = "same"
    #: How the meaning changed, or why there is no equivalent.
    note: str | None = None
    #: The library's ``file:line``, where a library made the call for the user's line.
    via: str | None = None
