"""A script at known sizes: the globals of its routine, and the memory that replaying it takes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cache, cached_property
from typing import Any

from torch import Tensor

from fxpasses.codegen.ir.sizes import evaluate
from fxpasses.runtime.arena import Life, Packing, pack
from fxpasses.runtime.kernels import Kernels
from fxpasses.runtime.script import Piece, Receive, Script, Show
from fxpasses.runtime.tensors import Check, Symbols, require_memory
from fxpasses.runtime.vetting import Vetting
from fxpasses.runtime.work import Memory, Work


class SizedPiece:
    """Its methods take the tensors of `piece.slots`."""

    def __init__(self, script: Script, piece: Piece, work: Work, vetting: Vetting | None) -> None:
        self.script, self.piece, self.work, self.vetting = script, piece, work, vetting
        self.starts = {buffer: evaluate(start, work.symbols) for buffer, (_, start) in piece.places.items()}
        self.read = [buffer for buffer in piece.places if buffer.role == "input" and buffer in work.users]

    def memory(self, roots: Sequence[Tensor]) -> Memory:
        memory = {buffer: (root, start) for (buffer, start), root in zip(self.starts.items(), roots, strict=True)}
        for buffer in self.read:
            require_memory(memory[buffer][0])
        return memory

    def run(self, roots: Sequence[Tensor]) -> None:
        self.work.run(self.memory(roots), self.vetting.invoke if self.vetting else None)


class Sizing:
    def __init__(self, script: Script, symbols: Symbols, kernels: Kernels, vetting: Vetting | None) -> None:
        self.script, self.symbols = script, symbols
        self.sized = cache(lambda layout: layout.at(symbols))  # repeated layers repeat their layouts
        programs = {id(piece.program): piece.program for piece in script.pieces}
        self.works = {key: Work(program, symbols, kernels) for key, program in programs.items()}
        self.pieces: dict[int, SizedPiece] = {}

        self.names: dict[str, Any] = {f"x{slot}": value for slot, value in script.constants.items()}
        self.names |= {f"x{slot}": evaluate(size, symbols) for slot, size in script.sizes.items()}
        for root, owned in script.owned.items():
            layout = self.sized(owned.layout)
            self.names[f"shape{root}"] = layout.sizes, layout.strides, layout.dtype
        for i, stage in enumerate(script.stages):
            if isinstance(stage, Piece):
                self.pieces[i] = SizedPiece(script, stage, self.works[id(stage.program)], vetting)
            elif isinstance(stage, Show):
                self.names[f"layout{stage.slot}"] = self.sized(stage.layout)
            elif isinstance(stage, Receive) and stage.layout is not None:
                self.names[f"check{stage.slot}"] = Check(self.sized(stage.layout), script.device, stage.origin)

    def nbytes(self, root: int) -> int:
        return evaluate(self.script.owned[root].nbytes, self.symbols)

    @cached_property
    def crossing(self) -> Packing:
        """The arena begins with the roots that pass between our own partitions. Their scratch follows."""
        roots = [root for root, owned in self.script.owned.items() if owned.home == "arena"]
        return pack(Life(root, self.nbytes(root), *self.script.lives[root]) for root in roots)

    @cached_property
    def needs(self) -> dict[Hashable, int]:
        """Bytes for the arena, for the pool of library calls' results, and for each lender by its number."""
        needs: dict[Hashable, int] = {
            "arena": self.crossing.nbytes + max(work.scratch.nbytes for work in self.works.values()),
            "pool": max(work.library_bytes for work in self.works.values()),
        }
        for slot, (lender, _) in self.script.lending.views.items():
            if slot in self.script.owned:
                needs[lender] = max(needs.get(lender, 0), self.nbytes(slot))
        return needs
