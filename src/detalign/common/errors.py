"""Failures that are told to the user as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class DetalignError(Exception):
    """A failure while running."""

    exit_status = 1


class InputError(DetalignError):
    """The user's input is wrong. The message names the file, the key or row, and how to fix it."""

    exit_status = 2


class BrokenJudgeError(InputError):
    """The judge cannot be loaded, so every trial that needs it would fail alike."""


class UnavailableError(DetalignError):
    """A server did not answer, or was overloaded. The same input may work later."""


class DivergedError(DetalignError):
    """The loss or its gradient is no longer finite."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped a run, which saved first."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


class Preempted(BaseException):
    """The trial was told to stop while it waited. It is no failure, so `except Exception` does not catch it."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or lists them all when none is near."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean `{nearest[0]}`?"
    return f"Choose from: {', '.join(choices)}."
