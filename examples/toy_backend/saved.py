"""Saves a model that was compiled for the toy device, and loads it under the same configuration and under another.

python examples/toy_backend/saved.py
"""

import tempfile
import warnings
from pathlib import Path

import torch
import toy_device
from run import Model
from toy_backend import ToyBackend, ToyConfig

import fxpasses


@torch.no_grad()
def main(path: Path) -> None:
    backend = ToyBackend()
    fxpasses.register_device("privateuse1", backend)
    device = toy_device.install("toy")

    torch.manual_seed(0)
    model, x = Model(), torch.randn(8, 16)
    expected = model(x)
    model, x = model.to(device), x.to(device)
    fxpasses.save(fxpasses.compile(model, (x,), options={"split_ops": ["example::rotate"]}), path)
    for config in (ToyConfig(), ToyConfig(lanes=256)):
        backend.config = config
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", fxpasses.FxpassesWarning)
            loaded = fxpasses.load(path)
        for _ in range(3):
            torch.testing.assert_close(loaded(x).cpu(), expected)
        rebuilt = any(warning.category is fxpasses.FxpassesWarning for warning in caught)
        print(f"{config}: {'compiled again' if rebuilt else 'loaded'}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "toy.fxp"))
