import os

import pytest
import torch

import emulated_gpu

# The tensors are small, and test processes run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--emulate-gpu", choices=emulated_gpu.MODES, help="run the CUDA tests on an emulated GPU")


def pytest_configure(config):
    if mode := config.getoption("--emulate-gpu"):
        emulated_gpu.install(mode)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    mode = emulated_gpu.mode()
    if marker := item.get_closest_marker("emulator"):
        if mode != marker.args[0]:
            pytest.skip(f"needs --emulate-gpu {marker.args[0]}")
    elif mode == "sm90" and item.get_closest_marker("cuda"):
        pytest.skip("needs kernels that run")
    if mode and item.get_closest_marker("cuda") and (marker := item.get_closest_marker("hardware")):
        pytest.skip(f"the emulated GPU lacks {marker.args[0]}")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)
