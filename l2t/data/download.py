"""A file at an http(s) address.

The downloader of `datasets` needs aiohttp, which it does not install, and has no limit on size.
"""

import hashlib
import os
import tempfile
from http.client import HTTPException, IncompleteRead
from pathlib import Path
from typing import IO
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import urlopen

from l2t.data.files import file_format
from l2t.data.records import check_size
from l2t.errors import UserError
from l2t.notes import note

TIMEOUT_S = 30


def download(url: str, label: str) -> Path:
    """Fetches the file afresh, so that an edit is never missed. The last copy serves when the server is away."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "l2t" / "downloads"
    path = folder / (hashlib.sha256(url.encode()).hexdigest() + file_format(label, label))
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # ranks download at the same time
            partial = Path(scratch) / path.name
            with partial.open("wb") as file:
                _fetch(url, label, file)
            partial.replace(path)
    except (OSError, HTTPException, ValueError) as error:
        gone = isinstance(error, HTTPError) and error.code < 500 and error.code != 429
        if gone or not path.exists():
            raise UserError(
                f"{label}: cannot download it: {error}. Check the address, or download the file and name its path."
            ) from None
        note(f"{label}: cannot download it ({error}), so the copy from the last download is used.")
    return path


def public_address(url: str) -> str:
    """The address without its password or query, which may be secret, for messages."""
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise UserError(f"a data source is not a valid URL: {error}") from None
    address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    if parts.username:
        raise UserError(f"{address}: a URL cannot hold a login. Download the file and name its path.")
    return address


def _fetch(url: str, label: str, file: IO[bytes]) -> None:
    with urlopen(url, timeout=TIMEOUT_S) as response:
        check_size(label, size=response.length or 0)
        while block := response.read(2**20):
            file.write(block)
            check_size(label, size=file.tell())
        if response.length:  # reading in blocks does not report a connection that closed early
            raise IncompleteRead(b"", response.length)
