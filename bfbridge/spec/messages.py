"""Helpers that make a refusal say where the fault lies and what was probably meant."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from bfbridge.errors import ModelError


@contextmanager
def located(place: str | None) -> Iterator[None]:
    """Put `place` in front of any ModelError raised inside."""
    try:
        yield
    except ModelError as error:
        if place is None:
            raise
        raise ModelError(f"{place}: {error}") from None


def shorten(text: object, width: int = 80) -> str:
    """`text`, cut to fit in a message."""
    text = str(text)
    return text if len(text) <= width else text[: width - 3] + "..."


def listing(items: Iterable[object], limit: int = 25) -> str:
    """The first few of `items`, separated by commas."""
    texts = [shorten(item, 40) for item in items]
    return ", ".join(texts[:limit]) + (", ..." if len(texts) > limit else "")


def suggest(wrong: object, choices: Iterable[object]) -> str:
    """A sentence that offers the closest choice or, failing that, all of them."""
    by_folded = {str(choice).casefold(): choice for choice in choices}
    close = difflib.get_close_matches(str(wrong).casefold(), list(by_folded)[:1000], n=1)
    if close:
        return f"Did you mean {by_folded[close[0]]!r}?"
    return f"Choose from: {listing(by_folded.values())}." if by_folded else "There are none."
