"""Runs batches of OpInfo samples through the backend. Only worker processes import this: see `opinfo`."""

import logging
import random
import sys
import types
import unittest
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from itertools import chain, zip_longest
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fxpasses
from benchmarks.workers import Failure, gpu_is_usable
from fxpasses.devices import InterpreterBackend
from fxpasses.devices.building import compile_binary
from tests.codegen import contract

# Their results hold whatever the memory held, so only the layout is compared.
UNINITIALIZED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
UNINITIALIZED |= {"resize_", "resize_as_"}
# Chains of ops whose samples magnify rounding so much that eager's error on a dozen values is a matter of luck.
ILL_CONDITIONED = {"nn.functional.multi_head_attention_forward"}

latest_calls = {}  # an entry's batches follow one another, and some entries take seconds to make their samples


@cache
def entries():
    if "expecttest" not in sys.modules and not find_spec("expecttest"):
        # torch's test utilities import it for a base class, and the samples use none of it.
        sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase)
    from torch.testing._internal import common_methods_invocations as invocations

    # Dynamo cannot trace this wrapper's seeding, so random ops would never reach the backend.
    invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    torch.set_num_threads(1)
    torch._functorch.config.donated_buffer = False  # one backward graph runs once for each sample
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    found = {op.full_name: op for op in invocations.op_db}
    # Their later results are dropout's seed, which we keep on the device, and which with no dropout is uninitialised.
    for name in ("torch.ops.aten._efficient_attention_forward", "torch.ops.aten._flash_attention_forward"):
        found[name].op = partial(lambda op, *args, **kwargs: op(*args, **kwargs)[:2], found[name].op)
    return found


def divides_by_zero(op, arguments):
    """The CPU raises for an integer remainder by zero, and on a GPU it is undefined."""
    divisor = arguments[0][0]
    return op.name == "__rmod__" and not divisor.is_floating_point() and not divisor.all()


def dtypes_of(op, args):
    dtypes = op.supported_dtypes(args.device)
    if args.gradients:
        dtypes = [dtype for dtype in op.supported_backward_dtypes(args.device) if dtype.is_floating_point]
    return [name for dtype in sorted(dtypes, key=str) if (name := str(dtype).removeprefix("torch.")) in args.dtypes]


def catalogue(args):
    """The names of the entries that support one of the run's dtypes."""
    return [name for name, op in entries().items() if dtypes_of(op, args) and (op.inplace_variant or not args.in_place)]


def function_of(op, args):
    def in_place(x, *others, **named):
        """The clone shows the strides that a write leaves to a tensor of the graph's own."""
        written = [x.clone()] if x.requires_grad else [x.clone(), x]
        return [variant(tensor, *others, **named) for tensor in written]

    variant = op.inplace_variant
    return in_place if args.in_place else op.op


def random_state(device):
    return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])])


def inputs_for(arguments, copy=contract.copy_of):
    """A copy of a sample's arguments, in which each tensor that wants a gradient is a leaf."""
    with torch.no_grad():
        inputs = copy(arguments)
    # Leaf by leaf, since the two trees differ where copying has made a tuple of a torch.Size.
    for given, copied in zip(tree_leaves(arguments), tree_leaves(inputs), strict=True):
        if isinstance(given, torch.Tensor):
            copied.requires_grad_(given.requires_grad)
    return inputs


def observed(result, inputs):
    """All that is compared: the result, the inputs after the call, and the gradients of those that have one."""
    outputs = [tensor for tensor in contract.tensors_in(result) if tensor.requires_grad]
    leaves = [tensor for tensor in contract.tensors_in(inputs) if tensor.requires_grad]
    if not outputs:
        return result, inputs
    # Uneven weights that every dtype holds exactly.
    weights = [(torch.arange(y.numel(), device=y.device) * 3 % 7 - 2.5).to(y.dtype).view(y.shape) for y in outputs]
    gradients = torch.autograd.grad(outputs, leaves, weights, retain_graph=True, materialize_grads=True)
    return result, inputs, [g.to_dense().clone(memory_format=torch.contiguous_format) for g in gradients]


@dataclass
class Sample:
    """One call of an op, and what eager makes of it in its own dtype and in float64."""

    dtype: str
    index: int
    arguments: tuple
    expected: tuple
    reference: tuple | None
    repeatable: bool

    @classmethod
    def run_eagerly(cls, op, dtype, index, arguments, args):
        """A `Failure` if eager rejects the arguments."""

        def call(inputs):
            return observed(function_of(op, args)(*inputs[0], **inputs[1]), inputs)

        # Copied outside the `try` blocks, where a fault of ours would pass for eager's.
        inputs, widened = inputs_for(arguments), inputs_for(arguments, contract.widened)
        state = random_state(args.device)
        try:
            expected = call(inputs)
        except Exception as error:
            if not gpu_is_usable():
                raise
            return Failure.of(error)
        repeatable = op.name not in UNINITIALIZED and state.equal(random_state(args.device))
        torch.set_default_dtype(torch.float64)
        try:
            reference = call(widened)
        except Exception:  # no float64 kernel: eager's own result stands in
            reference = None
        finally:
            torch.set_default_dtype(torch.float32)
        return cls(dtype, index, arguments, expected, reference, repeatable)

    def difference(self, actual, nearby_errors=None):
        scale = contract.largest(contract.tensors_in(self.arguments))
        return contract.difference(actual, self.expected, self.reference, scale, self.repeatable, nearby_errors)

    def nearby_errors(self, op, args, draws=8):
        """For each result, eager's largest error when the inputs move by one ulp."""

        def nudged(x):
            if not x.is_floating_point():
                return x
            towards = torch.where(torch.rand(x.shape) < 0.5, -torch.inf, torch.inf).to(x)
            return x.nextafter(towards).where(x.isfinite(), x).detach().requires_grad_(x.requires_grad)

        def error(result, reference):
            return contract.largest([result - reference]) if contract.largest(contract.tensors_in(result)) else 0.0

        torch.manual_seed(args.seed)
        moved = [tree_map_only(torch.Tensor, nudged, self.arguments) for _ in range(draws)]
        samples = [Sample.run_eagerly(op, self.dtype, self.index, arguments, args) for arguments in moved]
        errors = [map(error, tree_leaves(sample.expected), tree_leaves(sample.reference)) for sample in samples]
        return [max(column) for column in zip(*errors)]

    def describe(self):
        def brief(tensor):
            return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"

        args, kwargs = tree_map_only(torch.Tensor, brief, self.arguments)
        words = [*map(str, args), *(f"{key}={value}" for key, value in kwargs.items())]
        return f"{self.dtype} sample {self.index}: {', '.join(words)}"[:180]


def run_as_one_graph(function, samples, args, compile):
    """Returns what the compiled call returned, and what is observed of each sample."""
    calls, results = [inputs_for(sample.arguments) for sample in samples], []

    def program(calls):
        # `explain` returns a report and not the results, so they leave by a side effect, which Dynamo replays.
        results.extend([function(*positional, **named) for positional, named in calls])

    torch.compiler.reset()
    with torch._dynamo.error_on_graph_break(True):  # or the op would run in eager and pass unseen
        returned = compile(program, dynamic=args.dynamic)(calls)
    return returned, [observed(result, call) for result, call in zip(results, calls, strict=True)]


def tracing_failure(function, sample, args):
    """What the sample raises with no backend at all, if Dynamo or AOTAutograd cannot make one graph of it."""
    try:
        run_as_one_graph(function, [sample], args, partial(torch.compile, backend="aot_eager"))
    except Exception as error:
        return Failure.of(error)
    return None


def check(op, samples, args, outcome):
    explain = partial(fxpasses.explain, options={"interpret": args.device == "cpu", "cache": False})
    trace = ""
    try:
        report, results = run_as_one_graph(function_of(op, args), samples, args, explain)
    except Exception as error:
        if not gpu_is_usable():
            raise
        failure = Failure.of(error)
        faults, trace = [("error", failure.summary)], failure.trace
    else:
        faults = [sample.difference(actual) for sample, actual in zip(samples, results)]
        outcome.kernels += len(report.kernels)
        outcome.library_calls.update(report.library_calls)
        outcome.cuts += sum(partition.is_cut for plan in report.plans for partition in plan.partitions)
    # An error spoils the whole graph. So does one NaN in a backward, where the other samples' gradients are zero.
    if len(samples) > 1 and (trace or (args.gradients and any(faults))):
        for sample in samples:
            check(op, [sample], args, outcome)
        return

    for position, (sample, fault) in enumerate(zip(samples, faults)):
        if fault and fault[0] == "values" and op.full_name in ILL_CONDITIONED:
            fault = sample.difference(results[position], sample.nearby_errors(op, args))
            outcome.magnified += fault is None
        if fault is None:
            outcome.passed += 1
            outcome.dtypes.add(sample.dtype)
        elif trace and (failure := tracing_failure(function_of(op, args), sample, args)):
            outcome.untraceable.append(f"{sample.dtype} sample {sample.index}: {failure.summary}")
        else:
            outcome.faults.append({"kind": fault[0], "call": sample.describe(), "text": fault[1], "trace": trace})


def laid_out(tensor, order, step=1, offset=0):
    """The same values, with the dimensions lying in memory in `order`, outermost first."""
    memory = tensor.new_zeros(offset + tensor.numel() * step)[offset::step]
    view = memory.view([tensor.shape[dim] for dim in order]).permute([order.index(dim) for dim in range(len(order))])
    return view.copy_(tensor.detach()).detach().requires_grad_(tensor.requires_grad)


def transposed(tensor):
    return laid_out(tensor, range(tensor.dim())[::-1])


def shuffled(chance, tensor):
    dims = list(range(tensor.dim()))
    order = chance.choice([dims, dims[:1] + dims[2:] + dims[1:2], chance.sample(dims, len(dims))])
    return laid_out(tensor, order, step=chance.choice([1, 1, 2]), offset=chance.choice([0, 0, 1]))


def calls_of(op, dtype, args):
    """An entry's samples, shuffled so that the first few are varied. Nearly all come contiguous, so some are not."""
    torch.manual_seed(args.seed)
    chance = random.Random(f"{args.seed} {op.full_name} {dtype}")
    calls = list(enumerate(op.sample_inputs(args.device, getattr(torch, dtype), requires_grad=args.gradients)))
    chance.shuffle(calls)
    return [
        (dtype, index, ((call.input, *call.args), call.kwargs), chance.random() < 0.3)
        for index, call in calls[: args.samples]
    ]


def sample_of(op, dtype, index, arguments, is_turned, args):
    """Some ops refuse inputs of another layout, and then get theirs as they came."""
    if divides_by_zero(op, arguments):
        return Failure("an integer is divided by zero")
    if is_turned or args.layouts:
        chance = random.Random(f"{args.seed} {op.name} {dtype} {index}")
        move = partial(shuffled, chance) if args.layouts else transposed
        sample = Sample.run_eagerly(op, dtype, index, tree_map_only(contract.is_dense, move, arguments), args)
        if not isinstance(sample, Failure):
            return sample
    return Sample.run_eagerly(op, dtype, index, arguments, args)


def building_for_a_gpu():
    """The interpreter accepts much that the compiler does not."""
    original = InterpreterBackend.compile

    def compile(self, source, variant, device):
        compile_binary(source, variant, ("cuda", 90, 32))
        return original(self, source, variant, device)

    return mock.patch.object(InterpreterBackend, "compile", compile)


def run_batch(batch, outcome):
    """Fills in `outcome`, and returns how many samples the entry has."""
    op, args = entries()[batch.entry], batch.args
    if batch.entry not in latest_calls:
        by_dtype = [calls_of(op, dtype, args) for dtype in dtypes_of(op, args)]
        latest_calls.clear()
        latest_calls[batch.entry] = list(filter(None, chain.from_iterable(zip_longest(*by_dtype))))
    calls, samples = latest_calls[batch.entry], []
    for dtype, index, arguments, is_turned in calls[batch.start : batch.stop]:
        if isinstance(sample := sample_of(op, dtype, index, arguments, is_turned, args), Failure):
            outcome.rejected.append(f"{dtype} sample {index}: {sample.summary}")
        else:
            samples.append(sample)
    if samples:
        with building_for_a_gpu() if args.build else nullcontext():
            check(op, samples, args, outcome)
    return len(calls)
