"""The one rule by which a name that a user typed matches a name that we know."""

import re
from collections.abc import Iterable


def folded(name: str) -> str:
    """The name without its case, its separators and any leading mark. A number keeps its sign and its point."""
    if not any(map(str.isalpha, name)):
        return name.strip()
    return re.sub(r"^\W+|[\s_./:?()-]", "", name.casefold())


def respelt(typed: str, known: Iterable[str]) -> str:
    """The one known name that `typed` spells, or else `typed` itself."""
    matches = {name for name in known if folded(name) == folded(typed)}
    return matches.pop() if len(matches) == 1 else typed
