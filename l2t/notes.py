"""Messages for the person at the terminal. They go to stderr, since stdout carries results."""

import os
import sys


def note(message: str) -> None:
    """Print once for the whole job, however many ranks it has."""
    if os.environ.get("RANK", "0") == "0":
        print(message, file=sys.stderr, flush=True)
