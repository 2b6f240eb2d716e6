"""Times riemgame beside its peers and prints Markdown tables: on the CPU, and on CUDA if there is one."""

import argparse
import importlib
import os
import platform
import statistics
import time
import warnings
from contextlib import nullcontext

import torch

import riemgame
from benchmarks.harness import Row, measure
from riemgame_wgan.runs.tf32 import allow_tf32

WORKLOADS = {
    "example2": "paper",
    "gaussian": "paper",
    "mnist": "paper",
    "bilinear": "users",
    "tiny": "users",
    "dcgan": "users",
    "resnet": "users",
    "retraction": "orthogonal",
    "small_weights": "orthogonal",
    "rules": "rules",
    "competitive_small": "rules",
    "competitive_large": "rules",
    "scaling": "rules",
}


def table(rows: list[Row]) -> str:
    lines = ["| side | ms a step | speed-up | over | peak MB | first call, s | difference |", "|" + " --- |" * 7]
    named = {row.side.name: row for row in rows}
    for row in rows:
        peer = named[row.side.against or rows[0].side.name]
        ratio = statistics.median(theirs / own for theirs, own in zip(peer.times, row.times, strict=True))
        cells = [
            row.side.name,
            f"{row.seconds * 1e3:.4g}",
            *(("", "") if peer is row else (f"{ratio:.2f}×", peer.side.name)),
            f"{row.peak_bytes / 1e6:.3g}",
            f"{row.first_call:.1f}",
            "" if row.difference is None else f"{row.difference:.0e}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    everything = [*WORKLOADS, "compile"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all of: {', '.join(everything)}")
    parser.add_argument("--device", choices=["cpu", "cuda"])
    parser.add_argument("--seconds", type=float, default=2.0, help="roughly how long each side is timed")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for a busy machine and one thread")
    parser.add_argument("--tf32", action="store_true", help="let both sides round products and convolutions to TF32")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(everything):
        parser.error(f"unknown workload {min(unknown)!r}. Known: {', '.join(everything)}")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler, which measures memory, logs each start
    warnings.simplefilter("error", riemgame.SkippedStepWarning)  # stop at the first NaN
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    for name in [arguments.device] if arguments.device else ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
        device = torch.device(name)
        hardware = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
        if device.type == "cuda":
            hardware = f"{torch.cuda.get_device_name()}{', TF32' if arguments.tf32 else ''}"
        print(f"## {hardware}, torch {torch.__version__}", flush=True)
        for workload in arguments.names or everything:
            torch.manual_seed(0)
            if workload == "compile":
                text = importlib.import_module("benchmarks.compiling").report(device)
            else:
                build = getattr(importlib.import_module(f"benchmarks.{WORKLOADS[workload]}"), workload)
                # The paper's games get what `riemgame run` sets, and the others what torch gives a user's own loop.
                with allow_tf32(arguments.tf32) if arguments.tf32 or WORKLOADS[workload] == "paper" else nullcontext():
                    text = table(measure(build(device), device, arguments.seconds, clock))
            print(f"\n### {workload}\n\n{text}", flush=True)


if __name__ == "__main__":
    main()
