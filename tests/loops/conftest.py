import os

import pytest
import torch


@pytest.fixture
def unfused(monkeypatch):
    """Compiled steps run their traced graph as it is, where Inductor would take many seconds over it.

    With RIEMGAME_TEST_FUSED=1 in the environment, Inductor compiles these too.
    """

    def as_it_is(module, *_, **__):
        def run(*inputs):
            with torch.no_grad(), torch._C._DisableAutocast():
                return module(*inputs)

        return run

    if not os.environ.get("RIEMGAME_TEST_FUSED"):
        monkeypatch.setattr("torch._inductor.standalone_compile", as_it_is)
