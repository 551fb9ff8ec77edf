"""Kills a tiny run at random moments, and checks that each resume ends bit for bit like an uninterrupted run.

Run it from the checkout as `python -m benchmarks.kills --kills 30`. Further arguments go to `l2t train`.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from l2t.metrics.history import read_metrics
from tests.commands import LOG, STEPS, Project, assert_same_run, fault, saved_steps
from tests.tiny import save_tiny_model


def kill_and_resume(project: Project, whole: Path, seed: int, overrides: Sequence[str] = ()) -> str:
    """Every third seed aims at a save. Returns what the kill left behind."""
    draw, timings, run = random.Random(seed), read_metrics(whole), project.run
    command = project.start("train", "base.yaml", *overrides, env=fault(LOG, STEPS + 1))  # so it cannot finish first
    if seed % 3 == 0:
        step = draw.choice(saved_steps(whole))
        command.until(lambda: any(run.glob(f"global_step_{step}*")), interval=0.0005)
        time.sleep(draw.uniform(0, timings[step]["timing_s/save_checkpoint"]))
    else:  # from when the run folder appears or a step is logged, up to two steps later
        logged = draw.randrange(STEPS + 1)
        command.until(lambda: (run / "recipe.yaml").exists() and len(read_metrics(run)) >= logged)
        time.sleep(draw.uniform(0, 2 * timings[-1]["timing_s/step"]))
    command.kill()
    left = f"{len(read_metrics(run))} records, checkpoints {saved_steps(run)}"
    left += ", and one half written" * any(run.glob("global_step_*.partial"))
    project.assert_no_survivors()
    project.l2t("resume", "run")
    assert_same_run(run, whole)
    return left


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        model = save_tiny_model(folder / "model")
        with Project(folder / "whole", model) as whole:
            whole.l2t("train", "base.yaml", *arguments.overrides, fresh=True)
        for seed in range(arguments.kills):
            with Project(folder / str(seed), model) as project:
                left = kill_and_resume(project, whole.run, seed, arguments.overrides)
            print(f"kill {seed + 1} left {left}; the resumed run is identical", flush=True)


if __name__ == "__main__":
    main()
