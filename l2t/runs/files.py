"""Writes that survive a kill or a power cut: a reader finds the old content or the new, never a part."""

import os
from pathlib import Path

PARTIAL = ".partial"


def partial(path: Path) -> Path:
    """Where `path` is built, and where it is taken apart. Such a file or folder is never read."""
    return path.with_name(path.name + PARTIAL)


def publish(path: Path) -> None:
    """Flushes what was built in `partial(path)` to disk, and gives it its name."""
    flush(partial(path))
    partial(path).replace(path)
    _fsync(path.parent)


def flush(path: Path) -> None:
    for each in [*path.rglob("*"), path]:
        _fsync(each)


def write_text(path: Path, text: str) -> None:
    partial(path).write_text(text, encoding="utf-8")
    publish(path)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
