"""The custom ops at which the runtime's tests cut their programs."""

import torch
from torch import Tensor, nn

from tests.comparing import LOG

HOST = {}  # Python-side state that the ops read and write


@torch.library.custom_op("cases::mix", mutates_args=())
def mix(x: Tensor) -> Tensor:
    LOG.append("mix")
    return x + 0.5 * x.flip(-1)


mix.register_fake(lambda x: torch.empty_like(x))
mix.register_autograd(lambda ctx, grad: mix(grad))


@torch.library.custom_op("cases::drain", mutates_args=("level",))
def drain(level: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
    LOG.append("drain")
    HOST["level_address"] = level.data_ptr()
    taken = level * rate
    level.sub_(taken)
    return taken, taken.sum(-1)


drain.register_fake(lambda level, rate: (torch.empty_like(level), level.sum(-1)))


@torch.library.custom_op("cases::add_square", mutates_args=("out",))
def add_square(x: Tensor, out: Tensor) -> None:
    LOG.append("add_square")
    out.add_(x * x)


@torch.library.custom_op("cases::note", mutates_args=())
def note(x: Tensor, label: str) -> None:
    LOG.append((label, x.clone()))


note.register_fake(lambda x, label: None)
note.register_effect(torch.library.EffectType.ORDERED)


@torch.library.custom_op("cases::rotate", mutates_args=())
def rotate(x: Tensor) -> Tensor:
    LOG.append("rotate")
    return x.roll(HOST["shift"], -1)


rotate.register_fake(lambda x: torch.empty_like(x))


@torch.library.custom_op("cases::lookup", mutates_args=())
def lookup(x: Tensor) -> Tensor:
    LOG.append("lookup")
    return HOST["table"]


lookup.register_fake(lambda x: torch.empty_like(x))


@torch.library.custom_op("cases::remember", mutates_args=())
def remember(x: Tensor) -> Tensor:
    HOST["seen"].append(x)
    return x * 2


remember.register_fake(lambda x: torch.empty_like(x))

MIX = ["cases::mix"]


class Block(nn.Module):
    """Two linear layers with a split op between them."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 6)
        self.second = nn.Linear(6, 2)

    def forward(self, x):
        return self.second(mix(self.first(x).tanh()).sin())


def mixed(x):
    """The smallest program with a partition on each side of a cut."""
    return mix(x.sin() + 1).tanh() * 2
