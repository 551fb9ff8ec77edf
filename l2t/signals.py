"""Ctrl-C and SIGTERM ask a run to stop at the next point where nothing is lost."""

import signal
import sys

from l2t.errors import Stopped

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequests:
    """Inside `with`, the signals only set a flag, and `Stopped` exits with the shell's status for the signal."""

    def __init__(self) -> None:
        self.received: list[int] = []

    def requested(self) -> bool:
        return bool(self.received)

    def __enter__(self) -> None:
        self._before = [signal.signal(number, self._handle) for number in SIGNALS]

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number, handler in zip(SIGNALS, self._before, strict=True):
            signal.signal(number, handler)
        if kind is Stopped:
            sys.exit(128 + (self.received[0] if self.received else signal.SIGTERM))  # or another rank had the signal

    def _handle(self, number: int, _: object) -> None:
        if number == signal.SIGINT and number in self.received:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.received.append(number)
