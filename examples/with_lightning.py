"""τ-SGA in Lightning: manual optimization, with the game as the closure."""

from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import riemgame


class Wgan(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.G = nn.Linear(2, 2)
        self.D = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1, bias=False))

    def configure_optimizers(self) -> riemgame.GameOptimizer:
        critic = riemgame.orthogonal_groups(self.D)
        return riemgame.GameOptimizer(self.G.parameters(), critic, rule="sga", theta=2.0, lr=0.05, tau=5)

    def game(self, real: Tensor) -> Tensor:
        return self.D(real).mean() - self.D(self.G(torch.randn_like(real))).mean()

    def training_step(self, batch: list[Tensor]) -> None:
        opt: Any = self.optimizers()
        self.log("f", opt.step(closure=lambda: self.game(*batch)), prog_bar=True)  # no backward(), no zero_grad()


torch.manual_seed(0)
data = torch.tensor([2.0, -1.0]) + 0.5 * torch.randn(4096, 2)
model = Wgan()
trainer = lightning.Trainer(max_epochs=5, devices=1, logger=False, enable_checkpointing=False)
trainer.fit(model, DataLoader(TensorDataset(data), batch_size=128))

samples = model.G(torch.randn(4096, 2)).detach()
print(f"mean of the data {data.mean(0)}, of the samples {samples.mean(0)}")
