"""The network that both libraries train in the `neural` suite."""

import torch

HELD_OUT_COUNT = 250


def make_seeded_network() -> torch.nn.Module:
    torch.manual_seed(0)
    linear, relu = torch.nn.Linear, torch.nn.ReLU
    return torch.nn.Sequential(linear(2, 32), relu(), linear(32, 32), relu(), linear(32, 1))
