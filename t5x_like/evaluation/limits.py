"""How many rows to take of each set or suite: one number for all of them, or one for each name."""

import fnmatch
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from t5x_like.errors import UserError, unknown

# None takes every row. A mapping's keys are names or patterns, as in {"babi*": 1000, "*": 100}.
Limit: TypeAlias = int | Mapping[str, int | None] | None


def limit_of(limit: Limit, name: str) -> int | None:
    """Returns the limit of one set or suite: that of the first pattern that its name matches, or else none."""
    if not isinstance(limit, Mapping):
        return limit
    return next((rows for pattern, rows in limit.items() if fnmatch.fnmatchcase(name, pattern)), None)


def check_limit(limit: Limit, whose: str, names: Sequence[str] | None = None) -> None:
    """Refuses a limit below 1, and a pattern that matches none of `names`, where those are known."""
    for pattern, rows in (limit if isinstance(limit, Mapping) else {"*": limit}).items():
        if not isinstance(pattern, str) or not (rows is None or (isinstance(rows, int) and rows >= 1)):
            raise UserError(f"{whose} limit is {limit!r}. It must be at least 1, or left out for whole sets.")
        if names is not None and pattern != "*" and not fnmatch.filter(names, pattern):
            raise UserError(f"{whose} limit names nothing: {unknown('name or pattern', pattern, names)}")
