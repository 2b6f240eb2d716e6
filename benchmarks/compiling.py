"""How long the MNIST step takes to compile, in a new process, and what its graph holds."""

import os
import subprocess
import sys
import tempfile
import time

import torch

from benchmarks import paper

SETTINGS = {"τ-GDA": {"lr": 0.01, "tau": 5}, "τ-SGA": {"rule": "sga", **paper.MNIST_SGA}}


def report(device: torch.device) -> str:
    lines = ["| rule | cache | first step, s | fused kernels | library calls | mode |", "|" + " --- |" * 6]
    for rule in SETTINGS:
        with tempfile.TemporaryDirectory() as cache:
            for state in ("cold", "warm"):
                command = [sys.executable, "-m", __name__, device.type, rule]
                # Inductor keeps its precompiled header under TMPDIR, whatever its cache folder.
                environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
                done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
                lines.append(f"| {rule} | {state} | {done.stdout.strip()} |")
    return "\n".join(lines)


def _first_step(device: torch.device, rule: str) -> str:
    opt, game = paper.ours(paper.image_game(device)[0], **SETTINGS[rule])
    start = time.perf_counter()
    step = opt.compile(game)
    step().item()
    seconds = time.perf_counter() - start
    step.run(2)  # on a GPU, the third call captures the graph
    report = step.report()
    return f"{seconds:.1f} | {report.kernels} | {report.library_calls} | {report.mode}"


if __name__ == "__main__":
    print(_first_step(torch.device(sys.argv[1]), sys.argv[2]))
