"""An Executable's serial form holds all of it, and nothing but data."""

import dataclasses
import io
import json
import math
import threading
import zipfile

import pytest
import torch

import fxpasses
from fxpasses.errors import FormatError, NotStorable
from fxpasses.executable import Executable, executable_text, from_bytes, to_bytes
from fxpasses.executable.literals import callee_of, literal, resolve
from tests.processes import run_python

RUN = """
import sys, torch, unittest.mock

with unittest.mock.patch("importlib.metadata.entry_points"):  # as if installed, so that Dynamo need not be told of us
    import fxpasses
from fxpasses.devices import InterpreterBackend, backend_for
from fxpasses.executable import Executable, from_bytes, verify_executable
from fxpasses.runtime import KernelCache, Runner, RunOptions
from tests.executable import decoder

executable = verify_executable(from_bytes(open(sys.argv[1], "rb").read(), Executable))
device = executable.device
backend = InterpreterBackend() if device.type == "cpu" else backend_for(device)
run = Runner(executable, KernelCache(backend, device, executable.target), RunOptions())
weights = decoder.inputs(2, 0, device)[3:]
for step, rows in enumerate([3, 3, 3, 7, 7, 7]):
    (x, cache, position), eager = decoder.inputs(rows, step, device)[:3], decoder.inputs(rows, step, device)[:3]
    results = run([rows, x, weights[0], cache, position, weights[1]])
    torch.testing.assert_close([*results, cache], [*decoder.decode(*eager, *weights), eager[1]], atol=1e-4, rtol=1e-4)

counts = fxpasses.stats()
assert counts.replays == 4 * 3 and counts.captures >= 2 * 3, counts
ours = [f"fxpasses.{name}" for name in "frontend passes partition graphs codegen compiler backend".split()]
assert not {*ours, "torch._dynamo", "torch._inductor"} & sys.modules.keys()
if device.type == "cuda":
    assert executable.binaries and counts.kernels_compiled == 0
"""


@pytest.mark.slow
def test_a_decoder_runs_in_a_process_that_has_no_compiler(kernel_target, compile_decoder, tmp_path):
    executable = compile_decoder(kernel_target)
    assert [stage.kind for stage in executable.stages] == ["captured", "cut", "captured", "cut", "captured"]
    (tmp_path / "decoder").write_bytes(to_bytes(executable))
    run_python("-c", RUN, tmp_path / "decoder")


def test_it_reads_back_as_it_was(target, compile_decoder):
    executable = compile_decoder(target)
    data = to_bytes(executable)
    again = from_bytes(data, Executable)
    assert to_bytes(again) == data and executable_text(again) == executable_text(executable)
    assert again.binaries == executable.binaries and bool(again.binaries) == (target.device == "cuda")


def test_a_backward_keeps_its_checks_and_its_aten_form(executables):
    options = {"interpret": True, "verify": True}
    fxpasses.explain(lambda x: x.sin().sum(), options=options)(torch.ones(4, requires_grad=True))
    backward = from_bytes(to_bytes(executables[1]), Executable)
    assert backward.kind == "backward" and backward.checks and backward.references
    assert executable_text(backward.fallback) == executable_text(executables[1].fallback)


def test_literals_keep_their_types_and_their_bits():
    values = [None, True, 1, 1.0, -0.0, -math.inf, 1 << 70, 1j, "\ud800\n", (1,), [1], {"a": ()}, torch.device("meta")]
    values += [torch.bfloat16, torch.channels_last, torch.strided]
    assert repr(from_bytes(to_bytes([*values, math.nan]), list)) == repr([*values, math.nan])


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int64, torch.complex64])
def test_constants_keep_their_layouts(dtype):
    base = torch.arange(24).to(dtype).view(4, 6)
    odd = torch.zeros(17, dtype=torch.uint8)[:16].view(dtype)
    for tensor in (odd, base, base[1:, ::2].t(), base[0, 3], base[1, 1].expand(3), base[:0], base.to("meta")):
        again = from_bytes(to_bytes(tensor), torch.Tensor)
        assert (again.stride(), again.device) == (tensor.stride(), tensor.device)
        torch.testing.assert_close(again, tensor)


def test_code_that_cannot_be_stored_is_told_from_a_bug_in_storing_it():
    class Users:
        pass

    for opaque in (literal(Users()), callee_of(torch.ops.higher_order.cond), literal(torch.eye(2).to_sparse())):
        with pytest.raises(NotStorable):
            to_bytes([opaque])
    assert resolve(from_bytes(to_bytes(callee_of(torch.ops.aten.mm.default)), str)) is torch.ops.aten.mm.default
    with pytest.raises(fxpasses.CompileError, match="could not store.*cache=False"):
        to_bytes([threading.Lock()])


@pytest.mark.parametrize("name", ["nobody::registered.default", "os.system", "operator.attrgetter"])
def test_an_op_that_is_not_registered_is_named(name):
    with pytest.raises(fxpasses.OpNameError, match=f"{name}.*Import the module"):
        resolve(name)


def archive_of(document):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("executable.json", json.dumps({"version": 4, "records": [], "top": None} | document))
    return file.getvalue()


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"version": 1}, "version 1, and this release reads version 4"),
        ({"records": [["Path", "/"]]}, "Path"),
        ({"top": {"torch": "load"}}, "is no value"),
        ({"records": [["Formula", "open('file')"]]}, "no arithmetic"),
        ({"top": 3}, "found a int"),
    ],
)
def test_only_its_own_records_are_read(document, message):
    with pytest.raises(FormatError, match=message):
        from_bytes(archive_of(document), Executable)


def test_damaged_bytes_are_an_error_or_harmless(kernel_target, compile_decoder):
    data = to_bytes(compile_decoder(kernel_target))
    for at in range(0, len(data), len(data) // 60):
        with pytest.raises(FormatError):
            from_bytes(data[:at], Executable)
        try:
            again = from_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], Executable)
        except FormatError:
            continue
        assert to_bytes(again) == data  # a zip has fields that nobody reads


def test_it_is_frozen(compile_decoder, kernel_target):
    executable = compile_decoder(kernel_target)
    for part in (executable, executable.stages[0], executable.runs[0], executable.plans[0], executable.inputs[0]):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(part, dataclasses.fields(part)[0].name, None)
