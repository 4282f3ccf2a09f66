"""The wording of refusals and failed diagnostics: where the fault lies, and what was probably meant."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from bfbridge.errors import ModelError

_ABOVE_TOL = "is still above tol"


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


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)


def suggest(wrong: object, choices: Iterable[object]) -> str:
    """A sentence that offers the closest choice or, failing that, all of them."""
    by_folded = {str(choice).casefold(): choice for choice in choices}
    close = difflib.get_close_matches(str(wrong).casefold(), list(by_folded)[:1000], n=1)
    if close:
        return f"Did you mean {by_folded[close[0]]!r}?"
    return f"Choose from: {listing(by_folded.values())}." if by_folded else "There are none."


def improper_priors(names: list[str]) -> ModelError:
    return ModelError(
        f"{quoted(names)} {'has an improper prior' if len(names) == 1 else 'have improper priors'}, so the "
        "evidence is arbitrary. Use a proper prior or, if every compared model has this same one, pass "
        f"shared_improper={names} to bayes_factor() or compare()."
    )


def above_tol(error: float, tol: float, remedy: str = "max_seconds") -> list[str]:
    """The problem of an error that has not come down to the ceiling, if it has not."""
    return [] if error <= tol else [f"The error, {error:.2g}, {_ABOVE_TOL} = {tol:g}. Raise {remedy} or tol."]


def apart_from_tol(problems: Iterable[str]) -> tuple[str, ...]:
    """For an estimate that is part of a larger result, to which alone the ceiling applies."""
    return tuple(dict.fromkeys(text for text in problems if _ABOVE_TOL not in text))
