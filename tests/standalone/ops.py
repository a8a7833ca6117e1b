"""Defined with torch.library.Library, since a call of a `custom_op` imports Dynamo."""

import torch

_library = torch.library.Library("standalone", "DEF")
_library.define("attend(Tensor x, Tensor(a!) cache) -> Tensor")


def _attend(x, cache):
    cache[: len(x)] += x
    return cache[: len(x)] * 0.5


_library.impl("attend", _attend, "CompositeExplicitAutograd")
torch.library.register_fake("standalone::attend", lambda x, cache: torch.empty_like(x), lib=_library)
attend = torch.ops.standalone.attend.default
