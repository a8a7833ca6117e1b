"""Makes any use of padding show: spare memory holds NaN, and the callers' tensors lie between guards."""

import torch

from fxpasses.devices import cpu, cuda_graphs
from fxpasses.runtime import routine
from fxpasses.runtime.streams import StreamState

GUARD = 256  # bytes
ALL_ONES = 0xFF  # a NaN in every floating-point type


class Poison:
    def __init__(self, monkeypatch):
        self.states, self.copies, self.blocks = set(), [], []
        house = StreamState.house

        def housing(state, binding):
            house(state, binding)
            self.states.add(state)
            self.spread()

        def keeping(allocate):
            return lambda recorder, nbytes: self.copies.append(allocate(recorder, nbytes)) or self.copies[-1]

        monkeypatch.setattr(StreamState, "house", housing)
        monkeypatch.setattr(routine, "allocator", lambda device: lambda *layout: self.allocate(*layout, device))
        for recorder in (cpu._HostGraph, cuda_graphs._Recorder):
            monkeypatch.setattr(recorder, "allocate", keeping(recorder.allocate))

    def allocate(self, sizes, strides, dtype, device):
        nbytes = torch.empty_strided(sizes, strides, dtype=dtype, device="meta").untyped_storage().nbytes()
        self.blocks.append(torch.full((nbytes + 2 * GUARD,), ALL_ONES, dtype=torch.uint8, device=device))
        storage = self.blocks[-1].untyped_storage()[GUARD : GUARD + nbytes]
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, sizes, strides)

    def guarded(self, tensor):
        return self.allocate(tensor.shape, tensor.stride(), tensor.dtype, tensor.device).copy_(tensor)

    def spread(self):
        free = [it.base for s in self.states for pool in s.pools.values() for it in pool.buffers if not it.is_out()]
        for memory in (*self.copies, *free, *(state.memory.arena for state in self.states)):
            memory.view(torch.uint8).fill_(ALL_ONES)

    def check_guards(self):
        for block in self.blocks:
            assert (torch.cat([block[:GUARD], block[-GUARD:]]) == ALL_ONES).all(), "a write went past a tensor's end"
        self.blocks.clear()
