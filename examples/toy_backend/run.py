"""Runs a partitioned model on the toy device, and changes the backend's configuration between compiles.

python examples/toy_backend/run.py [DEVICE_NAME]
"""

import sys

import torch
import toy_device
from torch import Tensor, nn
from toy_backend import ToyBackend, ToyConfig

import fxpasses


@torch.library.custom_op("example::rotate", mutates_args=())
def rotate(x: Tensor) -> Tensor:
    return x.roll(1, -1)


rotate.register_fake(lambda x: torch.empty_like(x))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(rotate(self.first(x).relu()).tanh()).softmax(-1)


@torch.no_grad()
def main(name: str = "toy") -> None:
    backend = ToyBackend()
    fxpasses.register_device("privateuse1", backend)
    device = toy_device.install(name)

    torch.manual_seed(0)
    model, x = Model(), torch.randn(8, 16)
    expected = model(x)
    model, x = model.to(device), x.to(device)
    for config in (ToyConfig(), ToyConfig(lanes=256), ToyConfig(), ToyConfig(index_bits=64), ToyConfig()):
        backend.config = config
        torch.compiler.reset()  # Dynamo does not know of the configuration, and would keep its code
        before = fxpasses.stats()
        compiled = torch.compile(model, backend="fxpasses", options={"split_ops": ["example::rotate"]})
        for _ in range(3):
            torch.testing.assert_close(compiled(x.clone()).cpu(), expected)
        after = fxpasses.stats()
        outcome = "hit" if after.cache_hits > before.cache_hits else "miss"
        kernels, replays = after.kernels_compiled - before.kernels_compiled, after.replays - before.replays
        print(f"{x.device} {config}: {outcome}, {kernels} kernels compiled, {replays} replays")


if __name__ == "__main__":
    main(*sys.argv[1:])
