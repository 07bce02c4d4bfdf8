"""The error for a user's mistake, and the parts that messages are made of."""

import difflib
import re
from collections.abc import Iterable

# Control characters, surrogates, line separators, and the marks that reorder the text around them.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class UserError(Exception):
    """A mistake that the user can fix. The message names the cause and the remedy; the command exits with 2."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """Makes the error for a name that is not among `known`, with the nearest one or, failing that, all of them."""
    known = sorted(known)
    remedy = guess(name, known).strip() or f"Choose from: {', '.join(known) or '(none)'}."
    return UserError(f"Unknown {kind} '{name}'. {remedy}")


def is_out_of_memory(error: BaseException) -> bool:
    """Says whether an error is a lack of memory, for which XLA has no type of its own."""
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)


def is_unwinding(error: BaseException | None) -> bool:
    """Says whether an error is handled in cleaning up after an interrupt, which another must not cut short."""
    if error is None:
        return False
    return isinstance(error, KeyboardInterrupt | GeneratorExit) or is_unwinding(error.__context__)


def at_least(minimum: int, config: object, prefix: str, *fields: str) -> None:
    """Checks those of a config's `fields` that are set."""
    for field in fields:
        if (value := getattr(config, field)) is not None and not value >= minimum:  # NaN too.
            raise UserError(f"{prefix}{field} is {value}. It must be at least {minimum}.")


def check_skip(skip: int, count: int, item: str) -> None:
    """Refuses to skip more items than there are."""
    if not 0 <= skip <= count:
        raise UserError(f"`skip=` is {skip:,}, past the last {item} ({count:,}). Give a number from 0 to that.")


def guess(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that names the nearest of the `known` names, or nothing if none is near."""
    nearest = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f"Did you mean '{nearest[0]}'? " if nearest else ""


def visible(text: str) -> str:
    """Writes text as one line, with what cannot be seen spelled out."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def for_terminal(text: str) -> str:
    """Spells out what a terminal would obey and not show, apart from line ends and tabs."""
    return "".join(part if n % 2 else visible(part) for n, part in enumerate(re.split(r"(\r?\n|\t)", text)))
