"""Which metric keys docs/metrics.md describes."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "metrics.md"


def undocumented(keys):
    """The keys that match no first cell of a table whose first column is headed "Key"."""
    tables = re.findall(r"^\| Key \|.*\n((?:\|.*\n)+)", PAGE.read_text(encoding="utf-8"), re.MULTILINE)
    forms = re.findall(r"^\| `([^`]+)` \|", "".join(tables), re.MULTILINE)
    documented = re.compile("|".join(map(_pattern, forms)))
    return sorted({key for key in keys if not documented.fullmatch(key)})


def _pattern(form):
    form = form.replace("{", "(?:").replace("}", ")").replace(",", "|")
    return re.sub(r"@[nk]", r"@\\d+", re.sub(r"<\w+>", ".+", form))
