"""The one table that the passes, the partitioner, lowering and the runtime ask."""

import pytest
import torch

from fxpasses.ops.facts import OpCall, is_view_op, op_facts
from fxpasses.ops.names import find_op, op_name

aten = torch.ops.aten
MASK, INDEX = torch.ones(2, dtype=torch.bool), torch.ones(2, dtype=torch.long)


def test_writes():
    assert OpCall(aten.add_.Tensor, ("a", "b"), {}).written() == ["a"]
    assert OpCall(aten.add.out, ("a", "b"), {"out": "c"}).written() == ["c"]
    for training, written in ((True, ["mean", "variance"]), (False, [])):  # which its schema does not say
        call = OpCall(aten.native_batch_norm.default, ("x", None, None, "mean", "variance", training, 0.1, 1e-5), {})
        assert call.written() == written


def test_aliases():
    assert all(map(is_view_op, (aten.t.default, aten.split.Tensor, aten._unsafe_view.default)))
    assert not any(map(is_view_op, (aten.reshape.default, aten.add_.Tensor, aten.clone.default, len)))
    assert op_facts(aten.reshape.default).aliased == op_facts(aten.add_.Tensor).aliased == ("self",)


def test_draws():
    attention = aten._scaled_dot_product_flash_attention.default
    assert [OpCall(attention, ("q", "k", "v", *rest), {}).draws() for rest in ((), (0.0,), (0.1,))] == [0, 0, 1]
    assert [OpCall(aten.native_dropout.default, ("x", 0.5, train), {}).draws() for train in (True, False)] == [1, 0]


@pytest.mark.parametrize(("index", "waits"), [(MASK, True), (INDEX, False)])
def test_waits(index, waits):
    value = {"index": index}.get
    assert OpCall(aten.index_put.default, ("x", [None, "index"], "y"), {}).waits(value) == waits
    assert OpCall(aten.index.Tensor, ("x", ["index"]), {}).waits_for_a_shape(value) == waits


def test_arguments_by_name_have_their_defaults():
    assert OpCall(aten.add.Tensor, ("a",), {"other": "b"}).by_name() == {"self": "a", "other": "b", "alpha": 1}


@pytest.mark.parametrize("op", [aten.mm.default, aten.add.Tensor, torch.ops.prims.sin.default])
def test_a_name_leads_back_to_its_op(op):
    assert find_op(op_name(op)) is op
