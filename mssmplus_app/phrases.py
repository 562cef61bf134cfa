"""Names and counts inside a sentence."""

from collections.abc import Iterable


def listing(names: Iterable[object], limit: int = 8) -> str:
    """For messages, which stay short however many names there are."""
    names = list(names)
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return (", ".join(str(name)[:200] for name in names[:limit]) or "none") + more


def count(n: int, noun: str, plural: str = "") -> str:
    return f"{n:,} {noun if n == 1 else plural or noun + 's'}"
