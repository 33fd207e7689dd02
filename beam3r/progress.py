"""How long jobs report: given a number of steps, a context whose value is called after each."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

Advance = Callable[[], None]
Progress = Callable[[int], AbstractContextManager[Advance]]


def silent(total: int) -> AbstractContextManager[Advance]:
    return nullcontext(lambda: None)
