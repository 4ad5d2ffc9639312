"""The one exception that stands for a user's mistake."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

MAX_CHOICES = 50
LOGIN = r"[^/\s?]*|[^/\s:]*:(?!\d+[/?])[^@\s]*"  # What precedes the @ in a URL. A secret key may hold slashes.
_SECRETS = re.compile(rf"\b((?:https?|s3|gs):/+)(?:(?:{LOGIN})@)?([^\s?]*)(?:\?[^\s\"]*[^\s\".,:'])?", re.IGNORECASE)


class InputError(ValueError):
    """Something that the user can mend. The message gives the cause and the remedy."""

    def __init__(self, message: object = ""):
        super().__init__(without_secrets(str(message)))


def without_secrets(text: str) -> str:
    """Return a text with the `user:password@` and the query taken out of each URL in it."""
    return _SECRETS.sub(r"\1\2", text)


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known word, or lists them."""
    known = list(known)
    spelling = {each.lower(): each for each in known}
    if nearest := get_close_matches(word[:100].lower(), spelling, 1):  # Its time grows with the square of the length.
        return f"Did you mean '{spelling[nearest[0]]}'?"
    return f"Choose from: {', '.join(known[:MAX_CHOICES])}{', and more' * (len(known) > MAX_CHOICES)}."
