"""Errors that a user can act on. The command line prints them without a traceback."""

import difflib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


class GkdError(Exception):
    """A mistake in the input or the environment. The message names the cause and the cure."""


class Interrupted(KeyboardInterrupt):
    """Training stopped on a signal, after saving a checkpoint."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def some(items: Sequence[object], most: int = 5) -> str:
    """The first few items, and how many more there are."""
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + rest


def repeated(items: Iterable[object]) -> list[object]:
    """The items that occur more than once."""
    return [item for item, count in Counter(items).items() if count > 1]


def refuse_conflicts(folder: object, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Raise if an output folder was made with other settings than those wanted now."""
    changes = [
        f"{key.replace('_', '-')} is {stored.get(key)} there and {wanted.get(key)} here"
        for key in {**stored, **wanted}
        if stored.get(key) != wanted.get(key)
    ]
    if changes:
        raise GkdError(
            f"{folder} was made with other settings: {'; '.join(changes)}. "
            "Repeat the original settings, or choose another --out."
        )
