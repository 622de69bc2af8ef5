"""The errors that halu reports to its user."""

from collections.abc import Iterable
from difflib import get_close_matches

MOST_CHOICES_LISTED = 30


class HaluError(Exception):
    """A problem that the user can mend. The command line prints its message, without a traceback."""


class BadExample(HaluError):
    """One example cannot be processed. It is recorded with this reason, and the rest go on."""


def suggestion(typed: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """Return a sentence for a name that is not known: "Did you mean X?", or else the choices.

    `cutoff` is how alike the two names must be, from 0 to 1.
    """
    choices = list(known)
    if nearest := get_close_matches(typed, choices, 1, cutoff):
        return f"Did you mean {nearest[0]}?"
    more = f", and {len(choices) - MOST_CHOICES_LISTED} more" if len(choices) > MOST_CHOICES_LISTED else ""
    return (
        f"The choices are {', '.join(choices[:MOST_CHOICES_LISTED])}{more}." if choices else "There is none to choose."
    )
