"""Timing that the training benchmarks share."""

import ctypes
import statistics
import sys
import time
from collections import Counter

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile


def keep_freed_memory():
    """Stop glibc from returning large blocks to the system: page faults would swamp every contender."""
    if sys.platform == "linux":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)


def wall_times(jobs, device, seconds, rounds=7):
    """Median microseconds per call of each job. They take turns, so that drift affects all alike."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None

    def timed(job, calls):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            job()
        wait()
        return (time.perf_counter() - start) / calls

    for job in jobs.values():
        timed(job, 2)
    calls = {name: max(1, int(seconds / rounds / timed(job, 1))) for name, job in jobs.items()}
    samples = [{name: timed(job, calls[name]) for name, job in jobs.items()} for _ in range(rounds)]
    return {name: 1e6 * statistics.median(sample[name] for sample in samples) for name in jobs}


def kernel_times(job, calls=10):
    """Microseconds per call that the GPU spends in each kernel."""
    job()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(calls):
            job()
        torch.cuda.synchronize()
    times = Counter()
    for event in trace.events():
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            times[event.name] += event.device_time / calls
    return times


def peak_megabytes(job, device):
    """The most memory that one call holds at a time, beyond what was there before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        job()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        job()
    changes = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for change in sorted(changes, key=lambda event: event.start_ns()):
        held += change.nbytes()
        peak = max(peak, held)
    return peak / 1e6


def hardware(device):
    name = torch.cuda.get_device_name() if device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    return f"{name}, torch {torch.__version__}"


def print_table(header, rows):
    print("\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]), end="\n\n")
