"""metrics.jsonl, one record a step, and the reading of JSON lines that a run may still be writing."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pydantic import FiniteFloat, TypeAdapter

from l2t.errors import RunError, UserError
from l2t.types import Metrics

STEP = "training/global_step"
FILE = "metrics.jsonl"

T = TypeVar("T")

_RECORD = TypeAdapter(dict[str, int | FiniteFloat])


def append_metrics(run_dir: Path, record: Metrics) -> None:
    """Returns once the record is on disk, so that no checkpoint is ever ahead of its metrics."""
    path = run_dir / FILE
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record, allow_nan=False) + "\n")
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from error


def drop_torn_line(run_dir: Path) -> None:
    """Cuts off what a killed run left of its last record, so that the next one starts a line."""
    if (path := run_dir / FILE).exists():
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)


def read_metrics(run_dir: Path) -> list[Metrics]:
    """The records in the order they were logged; none before the first is."""
    path = run_dir / FILE
    return read_lines(path, _parse) if path.exists() else []


def _parse(line: bytes) -> Metrics:
    record = _RECORD.validate_json(line)
    if STEP not in record:
        raise ValueError
    return record


def read_lines(path: Path, parse: Callable[[bytes], T]) -> list[T]:
    """A last line that is cut short is passed over. Any other that `parse` refuses is an error."""
    records = []
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    records.append(parse(line))
                except (ValueError, RecursionError):
                    if line.strip() and line.endswith(b"\n"):
                        raise UserError(f"{path}:{number}: not a record that l2t wrote. Remove the line.") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    return records
