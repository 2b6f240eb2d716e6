"""A DCGAN loop for two torch optimizers. Only the line that makes them is new, and D's weights stay orthonormal."""

import torch
from torch import nn
from torch.nn.functional import softplus

import riemgame

torch.manual_seed(0)
stripes = torch.arange(8).remainder(2) * 2 - 1.0
images = stripes.expand(32, 1, 8, 8) * torch.empty(60, 32, 1, 1, 1).uniform_(0.5, 1)

G = nn.Sequential(
    nn.ConvTranspose2d(8, 16, 4, bias=False),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.ConvTranspose2d(16, 1, 4, 2, 1),
    nn.Tanh(),
)
D = nn.Sequential(nn.Conv2d(1, 16, 4, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(16, 1, 4))

# Before: opt_g, opt_d = (torch.optim.Adam(net.parameters(), lr=0.005, betas=(0.5, 0.999)) for net in (G, D))
opt = riemgame.GameOptimizer(G.parameters(), riemgame.orthogonal_groups(D), lr=0.005, base="adam", betas=(0.5, 0.999))
opt_g, opt_d = opt.min, opt.max

for real in images:
    fake = G(torch.randn(len(real), 8, 1, 1))

    opt_d.zero_grad()
    loss_d = softplus(-D(real)).mean() + softplus(D(fake.detach())).mean()
    loss_d.backward()
    opt_d.step()  # descends loss_d, as torch's Adam did

    opt_g.zero_grad()
    loss_g = softplus(-D(fake)).mean()
    loss_g.backward()
    opt_g.step()

print(f"mean of each column of the samples: {fake.detach().mean((0, 1, 2))}")
