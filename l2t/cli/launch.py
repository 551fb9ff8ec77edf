"""`--devices N`: runs the same command once for each rank, and ends them all when one fails."""

import os
import signal
import sys
import tempfile
import time

from l2t.errors import RunError, UserError
from l2t.processes import L2T, Child, thread_share
from l2t.signals import SIGNALS


def spread_over(devices: int) -> None:
    """Returns in each rank. The process that starts the ranks exits with their status instead."""
    if "WORLD_SIZE" in os.environ:
        if devices not in (1, int(os.environ.get("LOCAL_WORLD_SIZE", 1))):
            raise UserError("Under torchrun, leave out --devices: its --nproc-per-node sets the number of ranks.")
    elif devices > 1:
        with tempfile.TemporaryDirectory(prefix="l2t-") as folder:
            sys.exit(_supervise(devices, f"{folder}/rendezvous"))


def _supervise(devices: int, rendezvous: str) -> int:
    job = {"WORLD_SIZE": str(devices), "LOCAL_WORLD_SIZE": str(devices), "L2T_RENDEZVOUS": rendezvous}
    children = [
        Child([*L2T, *sys.argv[1:]], job | thread_share(devices) | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(devices)
    ]

    def forward(number: int, _: object) -> None:
        for child in children:
            child.process.send_signal(number)

    for number in SIGNALS:
        signal.signal(number, forward)
    orderly = {None, 0, *(128 + number for number in SIGNALS)}
    try:
        while True:
            statuses = [child.process.poll() for child in children]
            for rank, status in enumerate(statuses):
                if status is not None and status < 0:
                    hint = " The system does this when memory runs out." if -status == signal.SIGKILL else ""
                    raise RunError(f"rank {rank} was ended by {signal.Signals(-status).name}.{hint}")
            if None not in statuses or set(statuses) - orderly:
                return max(filter(None, set(statuses) - orderly or statuses), default=0)
            time.sleep(0.05)
    finally:
        for child in children:
            child.kill()
