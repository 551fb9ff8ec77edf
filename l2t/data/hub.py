"""A data set on the Hugging Face hub, read through `datasets`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from l2t.data.records import Record, check_size
from l2t.errors import UserError

DEFAULT_SPLITS = {"train": ("train",), "val": ("validation", "valid", "val", "dev", "test")}
_SOURCE = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(:(?P<config>[^@]+))?(@(?P<split>.+))?")


@dataclass(frozen=True, slots=True)
class HubSet:
    name: str
    config: str | None
    split: str | None  # may be a slice, such as train[:90%]

    @classmethod
    def parse(cls, source: str) -> Self | None:
        """The set that a source names. Without `hf:`, anything that may be a path is not one."""
        match = _SOURCE.fullmatch(source.removeprefix("hf:"))
        if source.startswith("hf:"):
            if not match:
                raise UserError(f"{source}: a hub data set is written hf:owner/name[:config][@split].")
        elif not match or "." in match["name"] or Path(match["name"]).parent.exists():
            return None
        return cls(**match.groupdict())


def read_hub(hub_set: HubSet, label: str, role: str, trained: list[HubSet]) -> Iterator[Record]:
    """`role` picks the default split, which is never one of those `trained` on."""
    from l2t.data.arrow_rows import BATCH_ROWS, read_batches

    try:
        builder = _prepare(hub_set, label)
        taken = {
            part.partition("[")[0].strip()
            for other in trained
            if other.name == hub_set.name and other.split
            for part in other.split.split("+")
        }
        dataset = builder.as_dataset(hub_set.split or _default_split(list(builder.info.splits), role, taken, label))
    except UserError:
        raise
    except Exception as error:  # the hub, the network and each format have errors of their own
        raise UserError(f"{label}: cannot load this hub data set: {error.__cause__ or error}") from None
    check_size(label, size=dataset.data.nbytes, rows=len(dataset))
    return read_batches(dataset.with_format("arrow").iter(BATCH_ROWS), label)


def _prepare(hub_set: HubSet, label: str) -> Any:
    import datasets
    import huggingface_hub.utils

    for library in (datasets.utils, huggingface_hub.utils):
        library.disable_progress_bars()
        library.logging.set_verbosity_error()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a request that only counts users
    builder = datasets.load_dataset_builder(hub_set.name, hub_set.config)
    check_size(label, size=builder.info.download_size or 0)  # every split is downloaded
    builder.download_and_prepare()
    return builder


def _default_split(splits: list[str], role: str, taken: set[str], label: str) -> str:
    for split in DEFAULT_SPLITS[role]:
        if split in splits and split not in taken:
            return split
    raise UserError(
        f"{label}: no split is an obvious choice for data.{role}; the splits are {', '.join(splits)}. "
        f"Name one, as in {label}@{splits[0]}, or a part of one, as in {label}@{splits[0]}[-200:]."
    )
