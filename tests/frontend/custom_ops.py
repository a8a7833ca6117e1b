"""Custom ops for the front end's tests. LOG holds what they did."""

import torch
from torch import Tensor

LOG = []
TABLE = torch.arange(4.0)


@torch.library.custom_op("frontend::tag", mutates_args=())
def tag(x: Tensor, label: str) -> Tensor:
    LOG.append(label)
    return x * 2


def _tag_backward(ctx, grad):
    (x,) = ctx.saved_tensors
    # Neither needs the gradient, the first is unused, and the others are used in the opposite order.
    tag(x, "unused")
    first, second = tag(x, "first"), tag(x, "second")
    return tag(grad, "back") + 0 * (grad * second) + 0 * first, None


tag.register_fake(lambda x, label: torch.empty_like(x))
tag.register_autograd(_tag_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]))


@torch.library.custom_op("frontend::note", mutates_args=())
def note(x: Tensor, label: str) -> None:
    LOG.append(label)


note.register_fake(lambda x, label: None)


@torch.library.custom_op("frontend::ordered", mutates_args=())
def ordered(x: Tensor) -> tuple[Tensor, Tensor]:
    LOG.append("ordered")
    return x + 1, x + 2


ordered.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))
ordered.register_effect(torch.library.EffectType.ORDERED)


@torch.library.custom_op("frontend::bump", mutates_args=("cache",))
def bump(cache: Tensor, x: Tensor) -> None:
    LOG.append("bump")
    cache.add_(x.sum())


@torch.library.custom_op("frontend::bump_all", mutates_args=("caches", "extra"))
def bump_all(caches: list[Tensor], extra: Tensor | None) -> Tensor:
    for i, cache in enumerate(caches):
        cache.add_(i + 1)
    return caches[0] * 2


bump_all.register_fake(lambda caches, extra: caches[0] * 2)


@torch.library.custom_op("frontend::table", mutates_args=())
def table(x: Tensor) -> Tensor:
    return TABLE


table.register_fake(lambda x: x.new_empty(4))

_library = torch.library.Library("frontend", "FRAGMENT")
_library.define("inner(Tensor x) -> Tensor")
_library.impl("inner", lambda x: x.sin() + 1, "CompositeImplicitAutograd")
_library.define("outer(Tensor x) -> Tensor")
_library.impl("outer", lambda x: torch.ops.frontend.inner(x).cos(), "CompositeImplicitAutograd")
_library.define("grow(Tensor(a!) x) -> ()")
_library.impl("grow", lambda x: (x.add_(1), None)[1], "CompositeImplicitAutograd")


@torch.library.triton_op("frontend::fused", mutates_args=())
def fused(x: Tensor) -> Tensor:
    return x.exp() + 1
