"""Starts the command line, as `l2t` or `python -m l2t`."""

import os
import sys


def start() -> None:
    """Begins again with glibc's per-thread cache off, which only the environment of a new program can ask for.

    That cache keeps scraps between freed tensors from merging, so a CPU run's heap would grow with every step.
    """
    if sys.platform == "linux" and "L2T_TUNED" not in os.environ:
        tunables = ":".join(filter(None, ["glibc.malloc.tcache_count=0", os.environ.get("GLIBC_TUNABLES")]))
        environment = os.environ | {"GLIBC_TUNABLES": tunables, "L2T_TUNED": "1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
    from l2t.cli import main

    main()


if __name__ == "__main__":
    start()
