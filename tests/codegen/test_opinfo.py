"""A seeded slice of the OpInfo run, and the contract that judges it."""

import json

import pytest
import torch

from tests.codegen.contract import copy_of, difference
from tests.processes import run_python

# One or two from each family of lowerings.
LOWERED = (
    "add,div.floor_rounding,where,cat,flip,constant_pad_nd,gather,index_add,scatter_add,sum,var,argmax,cumsum,"
    "log_softmax,nn.functional.layer_norm,nn.functional.cross_entropy,nn.functional.avg_pool2d"
)


def run_opinfo(device, folder, *flags):
    output = folder / "ops.json"
    run_python("-m", "tests.codegen.opinfo", "--device", device, "--jobs", "2", "--json", output, *flags)
    return json.loads(output.read_text())


@pytest.mark.slow
def test_each_family_runs_in_generated_kernels(kernel_target, tmp_path):
    entries = run_opinfo(kernel_target.device, tmp_path, "--ops", LOWERED, "--samples", "3", "--dtypes", "float32")
    assert {name: entry["how"] for name, entry in entries.items()} == dict.fromkeys(LOWERED.split(","), "generated")


@pytest.mark.slow
def test_a_seeded_slice_of_all_entries(kernel_target, tmp_path):
    entries = run_opinfo(kernel_target.device, tmp_path, "--entries", "80", "--samples", "1")
    assert sum(entry["how"] == "generated" for entry in entries.values()) >= 20


@pytest.mark.slow
def test_the_harness_itself_loses_no_sample(tmp_path):
    """The first entry's samples hold a torch.Size, and the second's cannot be transposed."""
    entries = run_opinfo("cpu", tmp_path, "--ops", "split_with_sizes_copy,view")
    assert [bool(entry["passed"]) and entry["rejected"] for entry in entries.values()] == [[], []]


@pytest.mark.slow
def test_a_sample_that_is_left_out_says_why(tmp_path):
    (entry,) = run_opinfo("cpu", tmp_path, "--ops", "tensor_split", "--dtypes", "int64").values()
    assert entry["passed"] and entry["untraceable"]  # some split where a tensor's values say
    assert all(why.startswith("int64 sample ") and "Unsupported" in why for why in entry["untraceable"])


X = torch.arange(1.0, 7.0).view(2, 3)


@pytest.mark.parametrize(
    ("actual", "expected", "kind"),
    [
        (X * (1 + 1e-7), X, None),
        (X * (1 + 1e-5), X, "values"),
        (X.bfloat16() * 1.02, X.bfloat16(), "values"),
        (X.long() + 2**60, X.long() + 2**60 + 1, "values"),
        (X.where(X > 1, torch.nan), X, "values"),
        (X, X.where(X > 1, torch.inf), "values"),
        (X.double(), X, "shape"),
        (X.t().contiguous().t(), X, "strides"),
        ((X, X.clone()), (X, X.view(2, 3)), "aliasing"),
    ],
)
def test_the_contract_tells_faults_from_rounding(actual, expected, kind):
    found = difference(actual, expected)
    assert (found and found[0]) == kind


def test_the_contract_allows_twice_eagers_error():
    assert difference(X - 0.019, X + 0.01, X.double()) is None
    assert difference(X - 0.021, X + 0.01, X.double())
    assert difference(X - 0.039, X + 0.01, X.double(), nearby_errors=[0.02]) is None
    assert difference(X - 0.041, X + 0.01, X.double(), nearby_errors=[0.02])


def test_copies_keep_layout_and_sharing():
    views = X[1:, ::2], X[0].expand(4, 3)
    copies = copy_of(views)
    assert difference(copies, views) is None
    assert copies[0].storage_offset() == 3 and copies[0].data_ptr() != views[0].data_ptr()
