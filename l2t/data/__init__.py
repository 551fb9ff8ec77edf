"""Files, URLs, hub sets and the built-in generators become tasks.

source ─ read ─▶ Record ─ name the columns ─▶ Record ─ check ─▶ Task
"""

from l2t.data.load import fingerprint, load_tasks

__all__ = ["fingerprint", "load_tasks"]
