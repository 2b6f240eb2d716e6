"""Ctrl-C and SIGTERM, put off until a run has been saved."""

import contextlib
import signal
from collections.abc import Iterator
from types import FrameType


class Interrupts:
    """Notes a signal in `number`. A second Ctrl-C, or any signal while `urgent`, raises at once."""

    def __init__(self) -> None:
        self.number = 0
        self.urgent = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Take over both signals."""
        handlers = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        again = self.number == number == signal.SIGINT
        self.number = number
        if again or self.urgent:
            raise KeyboardInterrupt
