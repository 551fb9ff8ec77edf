"""What l2t assumes of, and sets in, the process and its device."""

import ctypes
import os
import platform
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from l2t import ranks
from l2t.errors import RunError
from l2t.recipe.schema import Recipe
from l2t.types import Metrics

# Dense bfloat16 TFLOP/s from NVIDIA's data sheets. The first name that fits counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}
GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def tune_process() -> None:
    """On a CPU: repeatable sums, and an allocator that keeps freed tensors' pages instead of faulting them in anew."""
    if torch.cuda.is_available():
        return
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.set_deterministic_debug_mode("error")
    if GLIBC:
        trim_threshold, mmap_threshold = -1, -3
        GLIBC.mallopt(trim_threshold, -1)
        GLIBC.mallopt(mmap_threshold, 2**25)  # larger blocks still go back to the system at once


def trim_heap() -> None:
    """Gives free pages back. Passes differ in size, so the holes that they leave would otherwise add up."""
    if GLIBC:
        GLIBC.malloc_trim(0)


def compute_dtype(setting: str) -> torch.dtype:
    if setting != "auto":
        return getattr(torch, setting)
    if torch.cuda.is_available():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:  # torch has no public way to ask this of a CPU
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if native else torch.float32


def pass_budget(recipe: Recipe) -> int:
    """Episodes get more, since each pass of a group computes its opening again."""
    return recipe.train.max_tokens_per_pass or (4096 if torch.cuda.is_available() or recipe.env else 2048)


def describe_devices() -> str:
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else f"CPU ({torch.get_num_threads()} threads)"
    return f"{ranks.size()} × {name}"


def peak_flops() -> float | None:
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
    return next((tflops * 1e12 for model, tflops in PEAK_TFLOPS.items() if model in name), None)


def memory_metrics() -> Metrics:
    """The largest figure of any rank."""
    used = {"perf/cpu_memory_used_gb": psutil.Process(os.getpid()).memory_info().rss}
    if torch.cuda.is_available():
        used["perf/max_memory_allocated_gb"] = torch.cuda.max_memory_allocated()
        used["perf/max_memory_reserved_gb"] = torch.cuda.max_memory_reserved()
    everyone = ranks.gather(used)
    return {key: max(theirs[key] for theirs in everyone) / 2**30 for key in used}


@contextmanager
def memory_advice(phase: str, advice: str) -> Iterator[None]:
    """Turns running out of memory into a message that names the setting to change."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise RunError(f"out of memory while {phase}. {advice}") from error
        raise


class Stopwatch:
    """Seconds spent in each named phase."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds[phase] += time.perf_counter() - start
