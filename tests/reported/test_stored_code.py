"""Code that comes from the disk cache or from a saved file behaves as the function does now."""

import os
import pickle
import tempfile

import torch

from tests.comparing import check, same
from tests.reported.support import MATMUL, two_layers


def test_autocast_dtype_is_inherited(target):
    """An autocast region that names no dtype takes the ambient one, whatever is in the cache."""
    device = target.device

    def fn(x, w):
        with torch.autocast(device):
            return (x @ w).relu()

    for dtype in (torch.bfloat16, torch.float16):
        torch.compiler.reset()  # as in a new process, only the disk cache is left
        with torch.autocast(device, dtype=dtype, enabled=False):
            check(
                target.compile(fn, fullgraph=True),
                fn,
                lambda step: (torch.randn(3, 8, device=device), torch.randn(8, 5, device=device)),
                calls=3,
                rtol=2e-2,
                atol=2e-2,
            )


def test_autocast_dtype_is_switched(target):
    """A function compiled under bfloat16 autocast gives float16 under float16 autocast."""
    device = target.device
    model, _ = two_layers(device)
    for dtype in (torch.bfloat16, torch.float16):
        torch.compiler.reset()
        with torch.no_grad(), torch.autocast(device, dtype=dtype):
            check(
                target.compile(model, fullgraph=True),
                model,
                lambda step: (torch.randn(3, 4, device=device),),
                calls=3,
                rtol=2e-2,
                atol=2e-2,
            )


def test_saved_function_is_loaded_again(target):
    """A function compiled ahead of time and saved gives eager's results, unless saving is refused."""
    device = target.device

    def fn(x, w):
        return (x @ w).softmax(-1)

    def make_args(step):
        return torch.randn(3, 4, device=device), torch.randn(4, 5, device=device)

    with tempfile.TemporaryDirectory() as folder, torch._dynamo.config.patch(enable_aot_compile=True):
        path = os.path.join(folder, "function")
        try:
            target.compile(fn, fullgraph=True).aot_compile((make_args(0), {})).save_compiled_function(path)
        except RuntimeError:
            return
        torch.compiler.reset()
        with open(path, "rb") as file:
            loaded = torch.compiler.load_compiled_function(file)
        check(loaded, fn, make_args, **MATMUL)


def test_stored_code_keeps_its_own_constants(target):
    """Functions that differ only in one value of a constant table do not share stored code."""

    def with_table(values):
        return lambda codes: torch.tensor(values, device=codes.device)[codes] * 2

    for middle in (0.0, 0.5, 0.0):
        torch.compiler.reset()
        fn = with_table([middle if i == 20 else i / 8 for i in range(40)])
        check(target.compile(fn, fullgraph=True), fn, lambda step: (torch.randperm(40, device=target.device),), calls=3)


def test_a_compiled_module_is_pickled(target):
    """`torch.save` of a whole compiled module works, as it does with Inductor."""
    model, x = torch.nn.Linear(3, 2, device=target.device), torch.randn(4, 3, device=target.device)
    same(pickle.loads(pickle.dumps(target.compile(model)))(x), model(x))
