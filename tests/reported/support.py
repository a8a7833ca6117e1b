"""What these programs have in common."""

import copy

import torch
from torch import Tensor, nn

from tests.comparing import same

NAN = float("nan")
INF = float("inf")
MATMUL = {"rtol": 1e-4, "atol": 5e-4}  # any float32 summation order passes, TF32 does not
BATCHES = (8, 8, 8, 5, 7, 5, 7, 5, 3, 8, 6, 3, 3)  # full batches first, then sizes below them
DATA_DEPENDENT = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}


def with_gradients(fn):
    """A function that also returns the gradients of the arguments that need one."""

    def run(*args):
        result = fn(*args)
        leaves = [x for x in args if isinstance(x, Tensor) and x.requires_grad]
        return result.detach(), torch.autograd.grad(result.sin().sum(), leaves)

    return run


def same_state(module, reference, what, **tolerance):
    """Assert that two copies of a module hold the same parameters, buffers and gradients."""
    for (name, x), y in zip(module.state_dict().items(), reference.state_dict().values()):
        same(x, y, f"{what}: {name}", **tolerance)
    for (name, p), q in zip(module.named_parameters(), reference.parameters()):
        same(p.grad, q.grad, f"{what}: gradient of {name}", **tolerance)


def two_layers(device):
    """A small network, and a copy of it to run in eager."""
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).to(device)
    return model, copy.deepcopy(model)
