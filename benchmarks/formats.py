"""Formats of weights in plain torch ops, which the benchmark times, the sweep compiles and the tests draw."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Format:
    """A weight is (number - zero point) * scale. The numbers are integers, fp8, or entries of a table."""

    bits: int = 4
    word: torch.dtype = torch.uint8
    packed_along: int = 1  # 0 packs a word with neighbouring outputs, and 1 with neighbours along K
    transposed: bool = False  # outputs are neighbours in memory
    spelling: str = "stack"  # or "shifts", from a tensor of them; or "cat", with each word's numbers far apart
    signed: bool = False
    group: int = 128  # weights along K that share a scale; 0 for all of them
    zero_point: str = "constant"  # or "none", "integer" or "float"
    table: bool = False

    def make(self, outputs: int, length: int, dtype: torch.dtype, device: str) -> tuple[Tensor, ...]:
        """Random words, scales, zero points and a table. A size that is packed has to fill its words."""
        sizes = [outputs, length]
        sizes[self.packed_along] //= self.per_word
        stored = sizes[::-1] if self.transposed else sizes
        if self.word.is_floating_point:
            words = torch.randn(stored, device=device).to(self.word)
        else:
            words = torch.randint(256, (stored[0], stored[1] * self.word.itemsize), dtype=torch.uint8, device=device)
            words = words.view(self.word)
        groups = (outputs, length // (self.group or length), 1)
        scales = (torch.rand(groups, device=device) + 0.5) / (1 << self.bits)
        zeros = torch.randint(min(1 << self.bits, 128), groups, dtype=torch.int8, device=device)
        zeros = zeros if self.zero_point == "integer" else (zeros + 0.25).to(dtype)
        if self.transposed:
            scales, zeros = (x.transpose(0, 1).contiguous().transpose(0, 1) for x in (scales, zeros))
        return words, scales.to(dtype), zeros, torch.randn(1 << self.bits, device=device).to(dtype)

    @property
    def per_word(self) -> int:
        return 8 * self.word.itemsize // self.bits

    def expand(self, words: Tensor, scales: Tensor, zeros: Tensor, table: Tensor) -> Tensor:
        """The weight, in the type of the scales, with a row for each output."""
        numbers = self._numbers(words.T if self.transposed else words).unflatten(1, (scales.shape[1], -1))
        if self.table:
            numbers = table[numbers.long()]
        elif self.zero_point == "integer":
            numbers = numbers.int() - zeros
        offset = {"constant": 1 << self.bits - 1, "float": zeros}.get(self.zero_point)
        numbers = numbers.to(scales.dtype)
        return ((numbers if offset is None else numbers - offset) * scales).flatten(1)

    def _numbers(self, words: Tensor) -> Tensor:
        axis, mask, width = self.packed_along, (1 << self.bits) - 1, 8 * self.word.itemsize
        if self.per_word == 1:
            return words

        def field(words: Tensor, shift: Tensor | int) -> Tensor:
            if self.signed and self.word.is_signed:
                return words << width - self.bits - shift >> width - self.bits
            number = words >> shift & mask
            return (number.short() ^ 1 << self.bits - 1) - (1 << self.bits - 1) if self.signed else number

        if self.spelling == "shifts":
            shifts = torch.arange(self.per_word, dtype=self.word, device=words.device) * self.bits
            return field(words.unsqueeze(axis + 1), shifts if axis else shifts[:, None]).flatten(axis, axis + 1)
        parts = [field(words, i * self.bits) for i in range(self.per_word)]
        return (
            torch.cat(parts, axis) if self.spelling == "cat" else torch.stack(parts, axis + 1).flatten(axis, axis + 1)
        )


FORMATS = {
    "int8": Format(8, torch.int8, group=0, zero_point="none"),
    "fp8": Format(8, torch.float8_e4m3fn, group=0, zero_point="none"),
    "int4": Format(),
    "int4_zeros": Format(group=64, zero_point="float", spelling="cat"),
    "int4_words": Format(word=torch.int32, transposed=True, spelling="shifts", zero_point="integer"),
    "int4_across": Format(word=torch.int32, packed_along=0, transposed=True, spelling="shifts", zero_point="integer"),
    "nf4": Format(group=64, zero_point="none", table=True),
    "int2": Format(2, spelling="shifts", group=32),
}
