"""Times `l2t train` and TRL in turn on the same work. `make bench` sets TRL up and runs this."""

import argparse
import ctypes.util
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import psutil
from rich.console import Console
from rich.table import Table

from benchmarks.lines import step_values
from benchmarks.peer.cases import CASES, PEERS, TARGETS, Case, write_recipe

PHASES = {
    "sampling": ["gen"],
    "rewards": ["reward"],
    "update": ["adv", "old_log_prob", "update_actor"],
    "sending weights": ["sync_weights"],
}


@dataclass
class Run:
    """The steps after the first, which warms up."""

    seconds: dict[str, list[float]] = field(default_factory=dict)
    tokens: list[float] = field(default_factory=list)
    peak_gib: float = 0.0


def watch(command: list[str], environment: dict[str, str]) -> Run:
    """A whole step is the time from one step's line to the next, so it includes each trainer's logging."""
    run, last, output = Run(), None, []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with psutil.Popen(command, env=os.environ | environment, **pipes) as process:
        threading.Thread(target=_watch_memory, args=(process, run), daemon=True).start()
        for line in process.stdout:
            output.append(line)
            now, values = time.perf_counter(), step_values(line)
            if not values:
                continue
            if last:
                times = {name: sum(values.get(f"timing_s/{k}", 0.0) for k in ks) for name, ks in PHASES.items()}
                for name, seconds in ({"whole step": now - last} | times).items():
                    run.seconds.setdefault(name, []).append(seconds)
                run.tokens.append(values["perf/total_num_tokens"])
            last = now
    if process.returncode:
        raise SystemExit("".join(output[-60:]))
    return run


def _watch_memory(process: psutil.Process, run: Run) -> None:
    """The sum of the high-water marks of the trainer and of every process that it has running."""
    with suppress(psutil.NoSuchProcess):
        while True:
            run.peak_gib = max(run.peak_gib, sum(map(_high_water_gib, [process, *process.children(recursive=True)])))
            time.sleep(0.5)


def _high_water_gib(process: psutil.Process) -> float:
    with suppress(OSError, IndexError):  # it has ended
        return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20
    return 0.0


def run_l2t(case: Case, recipe: Path) -> Run:
    return watch([str(Path(sys.executable).with_name("l2t")), "train", str(recipe), f"--devices={case.ranks}"], {})


def run_trl(case: Case, recipe: Path, python: str, extra: list[str]) -> Run:
    if not (allocator := ctypes.util.find_library("tcmalloc_minimal")):
        raise SystemExit("TRL is fastest with tcmalloc. Install it: on Debian, libtcmalloc-minimal4.")
    environment = {
        "LD_PRELOAD": allocator,
        "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // case.ranks)),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={case.ranks}"] if case.ranks > 1 else []
    options = [f"--ranks={case.ranks}", *extra]
    return watch([python, *launcher, "-m", "benchmarks.peer.trl_trainer", str(recipe), *options], environment)


def table(name: str, runs: dict[str, Run]) -> Table:
    """Median seconds, with the range."""
    shown = Table(name, *runs)
    for phase in ["whole step", *PHASES]:
        times = [run.seconds[phase] for run in runs.values()]
        shown.add_row(phase, *(f"{median(t):.2f} s ({min(t):.2f} to {max(t):.2f})" for t in times))
    shown.add_row("tokens in all", *(f"{sum(run.tokens):,.0f}" for run in runs.values()))
    shown.add_row("peak memory", *(f"{run.peak_gib:.2f} GiB" for run in runs.values()))
    steps = [median(run.seconds["whole step"]) for run in runs.values()]
    shown.add_row("step, relative", *(f"{step / steps[0]:.2f}" for step in steps))
    return shown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to trl_trainer.py.")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(TARGETS))
    parser.add_argument("--steps", type=int, default=3, help="to time, after one to warm up")
    parser.add_argument("--only", nargs="+", choices=["l2t", *PEERS], help="the trainers to run")
    parser.add_argument("--data", type=Path, help="the SDPO repository's datasets folder, for tooluse and chemistry")
    parser.add_argument("--trl-python", default=".venv-trl/bin/python")
    parser.add_argument("--out", type=Path, help="append every step's figures to this JSON Lines file")
    options, extra = parser.parse_known_args()
    if not options.data and any(CASES[name].file for name in options.cases):
        parser.error("the real prompts need --data")
    for name in options.cases:
        case, runs = CASES[name], {}
        with tempfile.TemporaryDirectory() as folder:
            recipe = write_recipe(case, options.steps + 1, Path(folder), options.data)
            for trainer in options.only or ["l2t", *case.peers]:
                runs[trainer] = (
                    run_trl(case, recipe, options.trl_python, PEERS[trainer] + extra)
                    if trainer in PEERS
                    else run_l2t(case, recipe)
                )
        Console(width=130).print(table(name, runs))
        if options.out:
            with options.out.open("a") as out:
                print(json.dumps({"case": name} | {key: vars(run) for key, run in runs.items()}), file=out)
        if not case.shop and len({tuple(run.tokens) for run in runs.values()}) > 1:
            raise SystemExit("The trainers met different numbers of tokens, so their times do not compare.")


if __name__ == "__main__":
    main()
