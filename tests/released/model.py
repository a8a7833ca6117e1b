"""The model behind the stored files, which must stay as it is."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 2)
        for parameter in self.parameters():
            parameter.data = torch.linspace(-1, 1, parameter.numel()).view_as(parameter)

    def forward(self, x):
        return self.second(torch.sigmoid(self.first(x)) * 2)


CUT = ["aten::sigmoid"]
