"""The text form, and through it the signature."""

import re

import torch

from fxpasses import Rule
from fxpasses.executable import executable_text
from tests.runtime.custom_ops import MIX, mix


def test_it_shows_the_signature_the_buffers_and_the_stages(kernel_target, compile_decoder):
    executable = compile_decoder(kernel_target)
    text = re.sub(r"\bs\d+\b", "rows", executable_text(executable))
    for line in (
        "rows = x0, from 2, up to 64, traced at 3, read on every call",
        "float32[32, 16], weight",
        "float32[8, 16], written",
        "float32[rows, 16], 64*rows bytes, shared in pool 0",
        "cut cut_1  # decoder::attend.default is named as a cut (decoder.py:",
        "'layer 1')",
        "= aten::sort.default(",
        *(f"\n  {source.name}(" for source in executable.sources if source.ops),
    ):
        assert line in text


def test_it_shows_a_library_calls_strides_and_the_symbols_that_it_needs_exact(kernel_target, executables):
    x = torch.ones(5, 6, device=kernel_target.device)
    torch._dynamo.mark_dynamic(x, 0)
    kernel_target.explain(lambda x: x.t() @ x, options={"templates": ["aten"]})(x)
    assert re.search(r"\[6, (s\d+)\] strides \[1, 6\], .*, out=.*, at the exact \1", executable_text(executables[0]))


def test_it_shows_what_shares_memory(target, executables):
    x = torch.ones(4, 6, device=target.device)
    target.explain(lambda a, b: (mix(a + b[0]).t(), a[1:]), MIX)(x, x[1:])
    (executable,) = executables
    assert [each.alias_of for each in executable.inputs] == [None, 0]
    assert [each.alias_of for each in executable.outputs][:2] == [None, 0]
    assert "float32[6, 4] strides [1, 6]" in executable_text(executable)


def test_a_subgraph_is_an_opaque_constant(target, executables):
    target.explain(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, [x]))(torch.ones(2, device=target.device))
    assert re.search(r"x\d+ = <subgraph>.*= cond\(", executable_text(executables[0]), re.DOTALL)


def test_control_characters_are_spelled_out(target, executables):
    target.explain(lambda x: mix(x), [Rule(MIX[0], reason="\x1b[2J\nx")])(torch.ones(2, device=target.device))
    assert r"\x1b[2J\nx" in executable_text(executables[0])
