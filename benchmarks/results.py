"""Printing each measured figure beside its target."""


def show(what: str, value: float, unit: str = "x", *, at_least=None, at_most=None) -> None:
    """Print one figure, and whether it meets its target if it has one."""
    verdict = ""
    if at_least is not None:
        verdict = f"{'met' if value >= at_least else 'MISSED'}: at least {at_least:g}{unit}"
    elif at_most is not None:
        verdict = f"{'met' if value <= at_most else 'MISSED'}: at most {at_most:g}{unit}"
    print(f"  {what:<68} {f'{value:,.2f}{unit}':>14}  {verdict}".rstrip(), flush=True)
