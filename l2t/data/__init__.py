"""Files, URLs, hub sets and the built-in generators become tasks.

source ─ read ─▶ Record ─ name the columns ─▶ Record ─ check ─▶ Task
"""

from l2t.data.load import also_in, fingerprint, load_tasks, recipe_tasks

__all__ = ["also_in", "fingerprint", "load_tasks", "recipe_tasks"]
