"""A local file, read by the format that its name gives."""

from collections.abc import Iterator
from pathlib import Path

from l2t.data.columns import ColumnNames
from l2t.data.json_rows import read_json
from l2t.data.records import Record, check_size
from l2t.data.table_rows import read_table
from l2t.errors import UserError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def file_format(name: str, label: str) -> str:
    suffix = Path(name).suffix.lower()
    if suffix not in SUFFIXES:
        raise UserError(f"{label}: unknown format. The name of a data file ends in one of {', '.join(SUFFIXES)}.")
    return suffix


def read_file(path: Path, label: str, names: ColumnNames) -> Iterator[Record]:
    if path.is_dir():
        raise UserError(f"{label}: this is a folder. Name a data file in it, or a list of files.")
    if not path.is_file():
        raise UserError(f"{label}: no such file. Check the path; a hub data set is written hf:owner/name.")
    suffix = file_format(path.name, label)
    check_size(label, size=path.stat().st_size)
    if suffix == ".parquet":
        from l2t.data.arrow_rows import read_parquet  # pyarrow is slow to import

        return read_parquet(path, label)
    if suffix in (".csv", ".tsv"):
        return read_table(_read_text(path, label), label, names, "," if suffix == ".csv" else "\t")
    return read_json(_read_text(path, label), label)


def _read_text(path: Path, label: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{label}:{line}: the file is not UTF-8 text. Save it as UTF-8.") from None
