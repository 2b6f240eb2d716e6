"""τ-SGA in Accelerate, with the game as the closure. It runs alone, or under `accelerate launch`."""

from functools import partial

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import riemgame

accelerator = Accelerator()
torch.manual_seed(0)
data = torch.tensor([2.0, -1.0]) + 0.5 * torch.randn(4096, 2)

G: nn.Module = nn.Linear(2, 2)
D = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1, bias=False))
opt = riemgame.GameOptimizer(G.parameters(), riemgame.orthogonal_groups(D), rule="sga", theta=2.0, lr=0.05, tau=5)
G, D, wrapped, loader = accelerator.prepare(G, D, opt, DataLoader(TensorDataset(data), batch_size=128))
torch.manual_seed(1 + accelerator.process_index)  # each process draws its own noise


def game(real: Tensor) -> Tensor:
    return D(real).mean() - D(G(torch.randn_like(real))).mean()


for epoch in range(1, 6):
    for (real,) in loader:
        wrapped.step(partial(game, real))  # no backward(), no zero_grad()
    assert opt.last is not None  # the wrapper's step returns nothing
    accelerator.print(f"epoch {epoch}: f = {opt.last.losses.min:+.3f}")

samples = G(torch.randn(4096, 2, device=accelerator.device)).detach().cpu()
accelerator.print(f"mean of the data {data.mean(0)}, of the samples {samples.mean(0)}")
accelerator.end_training()
