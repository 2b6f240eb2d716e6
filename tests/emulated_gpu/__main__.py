"""Runs a module on the emulated GPU: PYTHONPATH=tests python -m emulated_gpu riemgame run mnist"""

import argparse
import runpy
import sys

import emulated_gpu

parser = argparse.ArgumentParser("python -m emulated_gpu", description=__doc__)
parser.add_argument("--mode", choices=emulated_gpu.MODES, default="interpret", help=str(emulated_gpu.MODES))
parser.add_argument("module")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
given = parser.parse_args()

emulated_gpu.install(given.mode)
sys.argv = [given.module, *given.arguments]
runpy.run_module(given.module, run_name="__main__", alter_sys=True)
