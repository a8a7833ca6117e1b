"""Runs batches of OpInfo samples through the backend. Only worker processes import this: see `opinfo`."""

import logging
import random
import sys
import types
import unittest
import warnings
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

import torch
from torch.utils._pytree import tree_map_only

import fxpasses
from benchmarks.workers import Failure, gpu_is_usable
from tests.codegen import contract

# Their results hold whatever the memory held, so only the layout is compared.
UNINITIALIZED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
UNINITIALIZED |= {"resize_", "resize_as_"}


@cache
def entries():
    if "expecttest" not in sys.modules and not find_spec("expecttest"):
        # torch's test utilities import it for a base class, and the samples use none of it.
        sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase)
    from torch.testing._internal import common_methods_invocations as invocations

    # Dynamo cannot trace this wrapper's seeding, so random ops would never reach the backend.
    invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    return {op.full_name: op for op in invocations.op_db}


def catalogue(device):
    """The names of the dtypes that each entry supports."""
    return {
        name: [str(dtype).removeprefix("torch.") for dtype in op.supported_dtypes(device)]
        for name, op in entries().items()
    }


def random_state(device):
    return torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state()


@dataclass
class Sample:
    """One call of an op, and what eager makes of it. `expected` and `reference` hold the result, then the inputs."""

    index: int
    arguments: tuple
    expected: tuple
    reference: tuple | None
    repeatable: bool

    @classmethod
    def run_eagerly(cls, op, index, arguments, device):
        """None if eager rejects the arguments."""

        def call(copied):
            return op.op(*copied[0], **copied[1]), copied

        state = random_state(device)
        try:
            expected = call(contract.copy_of(arguments))
        except Exception:
            if not gpu_is_usable():
                raise
            return None
        repeatable = op.name not in UNINITIALIZED and state.equal(random_state(device))
        torch.set_default_dtype(torch.float64)
        try:
            reference = call(contract.widened(arguments))
        except Exception:  # no float64 kernel: eager's own result stands in
            reference = None
        finally:
            torch.set_default_dtype(torch.float32)
        return cls(index, arguments, expected, reference, repeatable)

    def difference(self, actual):
        scale = contract.largest(contract.tensors_in(self.arguments))
        return contract.difference(actual, self.expected, self.reference, scale, values=self.repeatable)

    def describe(self):
        def brief(tensor):
            return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"

        args, kwargs = tree_map_only(torch.Tensor, brief, self.arguments)
        return ", ".join([*map(str, args), *(f"{key}={value}" for key, value in kwargs.items())])[:160]


def run_as_one_graph(function, samples, compile):
    """Returns what the compiled call returned, and each sample's result and inputs."""
    calls, results = [contract.copy_of(sample.arguments) for sample in samples], []

    def program(calls):
        # `explain` returns a report and not the results, so they leave by a side effect, which Dynamo replays.
        results.extend([function(*args, **kwargs) for args, kwargs in calls])

    torch.compiler.reset()
    with torch._dynamo.error_on_graph_break(True):  # or the op would run in eager and pass unseen
        returned = compile(program)(calls)
    return returned, list(zip(results, calls, strict=True))


def torch_shares_the_fault(function, sample):
    """Whether the sample fails with no backend at all, because Dynamo or AOTAutograd cannot handle it."""
    try:
        _, (actual,) = run_as_one_graph(function, [sample], lambda f: torch.compile(f, backend="aot_eager"))
    except Exception:
        return True
    return sample.difference(actual) is not None


def check(op, samples, device, outcome):
    options = {"interpret": device == "cpu", "cache": False}
    try:
        report, results = run_as_one_graph(op.op, samples, lambda f: fxpasses.explain(f, options=options))
    except Exception as error:
        if not gpu_is_usable():
            raise
        if len(samples) > 1:
            for sample in samples:
                check(op, [sample], device, outcome)
            return
        faults = [("error", Failure.of(error).summary)]
    else:
        outcome.kernels += len(report.kernels)
        outcome.library_calls.update(report.library_calls)
        outcome.cuts += sum(bool(partition.reasons) for plan in report.plans for partition in plan.partitions)
        faults = [sample.difference(actual) for sample, actual in zip(samples, results)]

    for sample, fault in zip(samples, faults):
        if fault is None:
            outcome.passed += 1
        elif torch_shares_the_fault(op.op, sample):
            outcome.skipped += 1
        else:
            outcome.faults.append(
                {"kind": fault[0], "sample": sample.index, "call": sample.describe(), "text": fault[1]}
            )


def run_batch(batch, outcome):
    """Fills in `outcome`, and returns how many samples the entry has in the batch's dtype."""
    op = entries()[batch.entry]
    torch.manual_seed(batch.seed)
    calls = list(enumerate(op.sample_inputs(batch.device, getattr(torch, batch.dtype))))
    random.Random(f"{batch.seed} {batch.entry} {batch.dtype}").shuffle(calls)  # so that the first few are varied
    samples = []
    for index, call in calls[batch.start : batch.stop]:
        if sample := Sample.run_eagerly(op, index, ((call.input, *call.args), call.kwargs), batch.device):
            samples.append(sample)
        else:
            outcome.skipped += 1
    if samples:
        check(op, samples, batch.device, outcome)
    return len(calls)
