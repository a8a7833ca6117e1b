"""The private torch APIs that the front end needs, as they are from torch 2.11 to 2.16."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import fx
from torch.autograd import forward_ad

from fxpasses.partition.compat import is_marked_static, is_triton_op, schema, storage_id
from fxpasses.versions import holds, private_apis_for, take_a_slower_way

with private_apis_for("tracing"):
    from torch._C import DispatchKey
    from torch._dispatch.python import enable_python_dispatcher as python_dispatcher
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import GlobalStateSource
    from torch._dynamo.utils import counters, flatten_graph_inputs
    from torch._functorch import config as aot_config
    from torch._functorch import partitioners
    from torch._functorch._aot_autograd import autograd_cache, descriptors, runtime_wrappers
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
    from torch._functorch._aot_autograd.schemas import OutputType, SerializableAOTDispatchCompiler
    from torch._functorch.aot_autograd import aot_module_simplified
    from torch._functorch.partitioners import must_recompute
    from torch._guards import TracingContext
    from torch._higher_order_ops.auto_functionalize import auto_functionalized, auto_functionalized_v2, get_mutable_args
    from torch._higher_order_ops.effects import _get_effect as effect_of
    from torch._higher_order_ops.effects import with_effects
    from torch._higher_order_ops.triton_kernel_wrap import (
        triton_kernel_wrapper_functional,
        triton_kernel_wrapper_mutation,
    )
    from torch._higher_order_ops.wrap import tag_activation_checkpoint
    from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
    from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense
    from torch._prims_common import suggest_memory_format
    from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
    from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
    from torch.fx.experimental.proxy_tensor import is_sym_node
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
    from torch.fx.node import _side_effectful_functions
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
    from torch.utils._pytree import tree_leaves, tree_map_only
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    real_tensors = _disable_current_modes
    storage_address = torch._C._storage_address  # type: ignore[attr-defined]  # a quick `storage_id` for plain tensors
    is_zero_tensor = torch.Tensor._is_zerotensor
    functorch_is_active = torch._C._are_functorch_transforms_active

__all__ = [
    "FakeTensor",
    "FunctionalTensor",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "auto_functionalized",
    "auto_functionalized_v2",
    "effect_of",
    "flatten_graph_inputs",
    "get_mutable_args",
    "is_dense",
    "is_marked_static",
    "is_sym_node",
    "is_triton_op",
    "must_recompute",
    "python_dispatcher",
    "schema",
    "storage_id",
    "suggest_memory_format",
    "tag_activation_checkpoint",
    "tree_leaves",
    "tree_map_only",
    "triton_kernel_wrapper_functional",
    "triton_kernel_wrapper_mutation",
    "unset_fake_temporarily",
    "with_effects",
]

# Ops and tensors


def is_erased(node: fx.Node) -> bool:
    return node._erased


def formula_to_nodes(graph: fx.Graph, formula: Any, symbols: dict[Any, fx.Node]) -> fx.Node:
    """Add the arithmetic of a sympy formula at the graph's insertion point."""
    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies = {symbol: fx.Proxy(node, tracer) for symbol, node in symbols.items()}
    return sympy_interp(PythonReferenceAnalysis, proxies, formula).node


def overlapping(tensors: list[torch.Tensor]) -> Iterable[int]:
    """The positions of those tensors of one storage that may share an element with another, as tracing judges it."""
    return torch._C._dynamo.guards.compute_overlapping_tensors(tensors, symbolic=False)


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def is_transformed(tensor: Any) -> bool:
    """Whether it is one of torch.func's wrappers."""
    return isinstance(tensor, torch.Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def write_count(tensor: torch.Tensor) -> int | None:
    """How often the tensor or a view of it was written, or None where torch does not count."""
    return None if tensor.is_inference() else tensor._version


def is_composite(op: OpOverload) -> bool:
    """Whether tracing replaces the op with the ops that it calls."""
    return op._can_decompose()


def has_autocast_rule(op: OpOverload) -> bool:
    return any(op.has_kernel_for_dispatch_key(key) for key in (DispatchKey.AutocastCPU, DispatchKey.AutocastCUDA))


def autocast_dtypes() -> dict[str, torch.dtype]:
    devices = torch._C._autocast_supported_devices()
    return {device: torch.get_autocast_dtype(device) for device in devices if torch.is_autocast_enabled(device)}


def depends_on_data(values: Any) -> bool:
    def is_symbolic(x: Any) -> bool:
        return x._has_symbolic_sizes_strides if isinstance(x, torch.Tensor) else isinstance(x, torch.SymInt)

    return any(free_unbacked_symbols(leaf) for leaf in tree_leaves(values) if is_symbolic(leaf))


def guard_dual_level() -> bool:
    """Has Dynamo guard on the level of forward-mode differentiation, and says whether one is open."""
    install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
    return forward_ad._current_level >= 0


def tracing_settings() -> list[object]:
    """The global state that AOTAutograd's result depends on."""
    cuda, shape_env = torch.backends.cuda, TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
    return [
        *(torch.__version__, torch.version.git_version, torch.get_default_dtype(), autocast_dtypes()),
        *map(torch.get_autocast_dtype, torch._C._autocast_supported_devices()),  # a region may inherit these
        *(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.are_deterministic_algorithms_enabled()),
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        *(cuda.math_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed(), torch._C._get_sdp_priority_order()),
        *(torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled, torch.compiler.config.cache_key_tag),
        *(torch._dynamo.config.specialize_float, shape_env and shape_env.settings),
        *(setting for _, setting in sorted(aot_config.get_config_copy().items())),
    ]


# Stepping in while AOTAutograd traces. These tables are read only by tracers, so eager code sees no change.


@contextlib.contextmanager
def kept_alive(targets: Iterable[Callable[..., Any]]) -> Iterator[None]:
    """Keep FX's dead code elimination away from calls of `targets`."""
    added = set(targets) - _side_effectful_functions
    _side_effectful_functions.update(added)
    try:
        yield
    finally:
        _side_effectful_functions.difference_update(added)


@contextlib.contextmanager
def intercepted(op: OpOverload, handler: Callable[..., Any]) -> Iterator[None]:
    """Call `handler(original, *args, **kwargs)` where the traced program would inline or functionalize `op`."""
    kernels, modes = dict(op.py_kernels), dict(op.python_key_table)
    composite = DispatchKey.CompositeImplicitAutograd

    def hook(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Beneath both of these modes, the caller is a fake implementation, and nothing is recorded.
        keys = torch._C._TorchDispatchModeKey
        if all(torch._C._get_dispatch_mode(key) is None for key in (keys.FUNCTIONAL, keys.PROXY)):
            return original(*args, **kwargs)
        return handler(original, *args, **kwargs)

    if is_composite(op):
        for key in {composite} | ({DispatchKey.Autograd} & kernels.keys()):
            op.py_kernels[key] = functools.partial(hook, kernels.get(key, functools.partial(op._op_dk, composite)))
    else:
        op.python_key_table[FunctionalTensorMode] = lambda mode, *args, **kwargs: handler(op, *args, **kwargs)
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels, op.python_key_table = kernels, modes
        op._dispatch_cache.clear()


@contextlib.contextmanager
def intercepted_writes(handler: Callable[..., Any]) -> Iterator[None]:
    """Call `handler(run, op, args, kwargs)` for each op that writes to an argument. `run()` functionalizes it."""
    original = FunctionalTensorMode.__torch_dispatch__

    def dispatch(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = functools.partial(original, mode, op, types, args, kwargs)
        return handler(run, op, args, kwargs or {}) if op._schema.is_mutable else run()

    FunctionalTensorMode.__torch_dispatch__ = dispatch  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        FunctionalTensorMode.__torch_dispatch__ = original  # type: ignore[method-assign]


def overwrite(tensor: FunctionalTensor, new: torch.Tensor) -> None:
    """Give a tensor that is being traced, and all its aliases, a new value."""
    tensor.replace_(new)
    tensor.commit_update()
    tensor.sync()


def call_native(op: OpOverload, *args: Any) -> Any:
    """A composite op as eager runs it, past the rewrites that torch has for it and its parts, and past autograd."""
    with torch._C._AutoDispatchBelowAutograd():
        return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args)


@contextlib.contextmanager
def beneath_tracing(arguments: Any) -> Iterator[Any]:
    """Suspend the trace, and give the fake tensors behind `arguments`."""
    fakes = tree_map_only(FunctionalTensor, lambda tensor: tensor.from_functional(), arguments)
    with _disable_current_modes(), TracingContext.get().fake_mode, torch.no_grad():  # type: ignore[union-attr]
        yield fakes


# AOTAutograd


def run_aot_autograd(
    gm: fx.GraphModule,
    inputs: Sequence[Any],
    compilers: dict[str, Callable[..., Any]],
    *,
    entries: Entries | None,
    eager_backward: bool,
    inline_triton_ops: bool,
    **arguments: Any,
) -> Callable[..., Any]:
    """Trace `gm`, or load it from `entries`. `compilers` has one function for each kind of graph."""
    forward = compilers["forward"]
    if entries is not None:
        forward = SerializableAOTDispatchCompiler(object, forward)  # type: ignore[type-var]
    settings = {
        "cse": False,  # it would merge cut ops
        "force_non_lazy_backward_lowering": eager_backward or aot_config.force_non_lazy_backward_lowering,
        "decompose_custom_triton_ops": inline_triton_ops and aot_config.decompose_custom_triton_ops,
        "bundled_autograd_cache": False,
        "force_autograd_cache": False,
    }
    counters["aot_autograd"]["total"] += 1  # DDP's optimizer learns from this that the first call will be a fake one
    token = _entries.set(entries)
    try:
        with aot_config.patch(settings):
            wrapped: Any = aot_module_simplified(
                gm,
                inputs,
                fw_compiler=forward,
                bw_compiler=compilers["backward"],
                inference_compiler=compilers["inference"],
                keep_inference_input_mutations=True,
                **arguments,
            )
    finally:
        _entries.reset(token)
    wrapped.serialize = None  # or `aot_compile` would take it for a function that torch knows how to save
    return wrapped


def boxed(compiled: Callable[..., Any], *, backward: bool, receipt: Receipt | None = None) -> Callable[..., Any]:
    """`compiled` with the marks that AOTAutograd looks for. A partial takes them and adds no Python frame."""
    call: Any = functools.partial(compiled)
    if backward:  # Dynamo shields the forward itself, but not a backward that runs inside a compiled function.
        call = torch.compiler.disable(call)
    call._boxed_call = True
    if receipt is not None:
        call._fx_graph_cache_key = receipt  # torch copies this into the entry that it asks to be saved
    return call


def is_static(placeholder: fx.Node, static_arguments: frozenset[int]) -> bool:
    """Whether an ATen graph's input is a module's own tensor, or one of these arguments of Dynamo's graph."""
    origin = placeholder.meta.get("desc")
    while isinstance(origin, descriptors.SubclassGetAttrAOTInput):
        origin = origin.base
    if isinstance(origin, descriptors.PlainAOTInput):
        return origin.idx in static_arguments
    return isinstance(origin, (descriptors.ParamAOTInput, descriptors.BufferAOTInput))


def written_afterwards(forward: fx.Graph) -> list[fx.Node]:
    """The inputs whose new values the graph returns, for AOTAutograd to copy into them where autograd sees it."""
    outputs = forward.output_node().meta.get("desc", ())
    written = [out.mutated_input for out in outputs if isinstance(out, descriptors.InputMutationAOTOutput)]
    return [node for node in forward.find_nodes(op="placeholder") if node.meta.get("desc") in written]


def in_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def pin_to_its_pass(node: fx.Node) -> None:
    """Have a joint graph's node run only in the pass, forward or backward, that called it."""
    node.meta["partitioner_tag"] = "must_be_in_backward" if in_backward(node) else "must_be_in_forward"
    if not in_backward(node):
        node.meta["recompute"] = torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE


def is_saved_unchecked(node: fx.Node) -> bool:
    """Whether an autograd.Function kept the tensor on its context, where eager lets it be written."""
    return bool(node.meta.get("saved_tensor_with_no_vc_check"))


def min_cut_partition(
    joint: fx.GraphModule, inputs: Any, revise: Callable[[list[fx.Node]], list[fx.Node]], **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Torch's forward and backward, with `revise` having the last word on which nodes are saved."""
    choose = partitioners.choose_saved_values_set  # Dynamo's lock keeps other compilations out meanwhile
    partitioners.choose_saved_values_set = lambda *args, **named: revise(choose(*args, **named))
    try:
        return partitioners.min_cut_rematerialization_partition(joint, inputs, **options)
    finally:
        partitioners.choose_saved_values_set = choose


def _metadata() -> Any:
    return TracingContext.get().fw_metadata


def donate_nothing() -> None:
    """Saved activations are never overwritten, so torch need not refuse `retain_graph`."""
    if donated := _metadata().bw_donated_idxs:
        donated.clear()


def outputs_rebuilt_from_inputs() -> frozenset[int]:
    """The outputs of the forward being compiled that are, in eager, an input or a view of one."""
    meta = _metadata()
    first = len(meta.tokens) + meta.num_mutated_inp_runtime_indices
    kinds = (OutputType.is_input, OutputType.alias_of_input)
    return frozenset(first + i for i, output in enumerate(meta.output_info) if output.output_type in kinds)


def written_arguments(count: int) -> frozenset[int] | None:
    """Which of Dynamo's `count` arguments the graph being compiled writes, or None if merging has mixed them up."""
    inputs = _metadata().input_info
    written = frozenset(i for i, info in enumerate(inputs) if info.mutates_data)
    return written if len(inputs) == count or not written else None


def direct_call_writes() -> tuple[int, ...] | None:
    """The inputs that the graph being compiled writes, or None if it needs AOTAutograd's wrappers."""
    meta = _metadata()
    needs_wrappers = (
        TracingContext.get().fakify_first_call
        or aot_config.functionalize_rng_ops
        or meta.tokens
        or meta.num_mutated_inp_runtime_indices
        or meta.num_outputs_aliased
        or meta.num_intermediate_bases
        or meta.dynamic_outputs
        or meta.grad_enabled_mutation is not None
    )
    return None if needs_wrappers else tuple(meta.mutated_graph_handled_indices_seen_by_autograd)


def takes_arguments_as_given(graph: fx.Graph, count: int) -> bool:
    """Whether AOTAutograd neither merged, unpacked nor added inputs, and wraps no output in a subclass."""
    inputs = [node.meta.get("desc") for node in graph.find_nodes(op="placeholder")]
    outputs = graph.output_node().meta.get("desc", [None])
    kinds = descriptors.PlainAOTOutput, descriptors.SavedForBackwardsAOTOutput
    plain_outputs = all(isinstance(output, kinds) for output in outputs)
    return plain_outputs and inputs == [descriptors.PlainAOTInput(i) for i in range(count)]


# AOTAutograd's autograd.Function, of which each training graph has its own. Its two methods look at every saved
# tensor several times a call. They are replaced in the class itself, which compiled autograd goes on recognizing.


def streamlined_apply(args: Sequence[Any], outputs: Sequence[Any]) -> Callable[..., Any] | None:
    """The bare `apply` of the Function that made `outputs` of `args`, or None if it needs its wrappers.

    The graph must be one that `takes_arguments_as_given` and `direct_call_writes` accepted.
    """
    try:
        return _streamlined_apply(args, outputs)
    except AttributeError as error:
        take_a_slower_way("calling a training graph directly", error)
        return None


def _streamlined_apply(args: Sequence[Any], outputs: Sequence[Any]) -> Callable[..., Any] | None:
    ctx: Any = next((x.grad_fn for x in outputs if isinstance(x, torch.Tensor) and x.grad_fn), None)
    if not hasattr(ctx, "_forward_cls") or not all(map(_is_plain_argument, args)):
        return None
    if ctx.needs_input_grad != tuple(getattr(x, "requires_grad", False) for x in args):
        return None  # the wrappers detach an input that gets no gradient
    function, meta = ctx._forward_cls, ctx._forward_cls.metadata
    if not (meta.num_tensors_saved_with_no_vc_check or meta.num_opaque_objects_saved_for_bw):
        if not (meta.num_unsafe_view_outputs or meta.dynamic_saved_tensors_idxs):
            function.forward = staticmethod(_lean_forward(function))
        if not hasattr(function, "_bwd_fn"):  # later versions generate a lean one themselves
            function.backward = staticmethod(_lean_backward(function))
    return super(torch.autograd.Function, function).apply


def _is_plain_argument(x: Any) -> bool:
    if isinstance(x, torch.Tensor):
        return not torch._C._functorch.is_functorch_wrapped_tensor(x)
    return isinstance(x, (int, float))


def _lean_forward(function: Any) -> Callable[..., Any]:
    meta, compiled = function.metadata, function.compiled_fw
    count, tensors = meta.num_forward_returns, meta.tensors_saved_for_backwards_with_vc_check_slice
    sizes = meta.symints_saved_for_backwards_slice
    constant = [
        i for i, x in enumerate(meta.output_info) if issubclass(x.raw_type, torch.Tensor) and not x.requires_grad
    ]
    note_streams = getattr(runtime_wrappers, "_snapshot_external_objects", None)
    without_autocast = torch._C._DisableAutocast

    def forward(ctx: Any, *args: Any) -> tuple[Any, ...]:
        with without_autocast():  # the graph has its casts already
            results = compiled(list(args))
        # A view holds its base. Were that an output, it would hold `ctx`, and nothing could free the three.
        ctx.save_for_backward(*[x.detach() if x._is_view() else x for x in results[tensors]])
        ctx.symints, ctx.opaque_objects, ctx._tensors_no_vc_check = results[sizes], [], []
        if constant:
            ctx.mark_non_differentiable(*[results[i] for i in constant])
        ctx._materialize_non_diff_grads = False
        if note_streams:
            note_streams(ctx)
        return tuple(results[:count])

    return forward


def _lean_backward(function: Any) -> Callable[..., Any]:
    meta, general, run = function.metadata, function.backward, function._backward_impl
    prologue: Any = runtime_wrappers._backward_prologue_functional

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():  # create_graph=True
            return general(ctx, *grads)
        # Given no saved values to walk through, the prologue only checks the modes and lays out the tangents.
        return tuple(run(ctx, [*ctx.symints, *ctx.saved_tensors, *prologue((), (), (), meta, None, *grads)]))

    return backward


# AOTAutogradCache. Torch builds an entry and rebuilds a function from it. The key and the storage are ours: its
# own key would import Inductor's lowerings and hash all of their source, which takes over a second.


class Entries(Protocol):
    """Where one trace's entries are kept."""

    def load(self, holds: Callable[[str | None], bool]) -> tuple[Any, list[Any]] | None: ...

    def save(self, guards: str | None, entry: Any, compiled: list[Any]) -> None: ...


def is_described_by_its_code(gm: fx.GraphModule) -> bool:
    """False if tracing `gm` runs Python of the user's that its printed code only names."""
    hooks = hasattr(gm, "saved_tensors_hooks_pack_0") or gm.meta.get("_checkpoint_context_fn") is not None
    if hooks or any(node.op == "call_module" or node.meta.get("is_wrapped") for node in gm.graph.nodes):
        return False
    try:
        autograd_cache.check_cacheable(gm)
    except autograd_cache.BypassAOTAutogradCache:
        return False
    return True


def mutates_inputs() -> bool:
    return any(info.mutates_data or info.mutates_metadata for info in _metadata().input_info)


@dataclasses.dataclass(frozen=True)
class Receipt:
    """Travels with a compiled graph, because a lazy backward is saved long after `run_aot_autograd` returned."""

    entries: Entries
    compiled: Any


@dataclasses.dataclass
class _StoredGraph:
    """Takes the place of Inductor's compiled graph in an entry. `compiled` is stored apart, and put back on loading."""

    backward_state_indices: list[int] | None = None  # None in a forward
    num_symints_saved_for_bw_: int | None = None
    compiled: Any = None

    def load(self, example_inputs: object) -> Any:
        return self.compiled

    def post_compile(self, compiled: Any, config: object) -> Callable[..., Any]:
        return boxed(compiled, backward=self.backward_state_indices is not None)


_entries: ContextVar[Entries | None] = ContextVar("fxpasses_entries", default=None)


def can_store_traces() -> bool:
    return _is_routed() and not torch._dynamo.config.caching_precompile  # which wants entries of Inductor's kind


@functools.cache
def _is_routed() -> bool:
    return holds(_route_cache, "keeping traces on disk")


def _route_cache() -> bool:
    """Wrap the cache's three steps, once. Every call that is not for one of our graphs passes straight through."""
    their_lookup, their_save = AOTAutogradCache._lookup, AOTAutogradCache.save
    their_key = autograd_cache.autograd_cache_key

    def make_key(*args: Any, **named: Any) -> tuple[str, list[str]]:
        return their_key(*args, **named) if _entries.get() is None else ("fxpasses", [])

    def lookup(key: str, local: bool, remote: bool, args: Any, *rest: Any, **named: Any) -> Any:
        entries = _entries.get()
        if entries is None:
            return their_lookup(key, local, remote, args, *rest, **named)
        sizes = [size.node.hint for size in AOTAutogradCache._filter_backed_symints(args)]
        found = entries.load(lambda guards: not guards or bool(AOTAutogradCache.evaluate_guards(guards, sizes)))
        if found is None:
            return None
        entry, graphs = found
        for part, compiled in zip((entry.compiled_fw, entry.compiled_bw), graphs):
            part.compiled = compiled
        return entry, b""

    def save(key: str, entry: Any, *rest: Any, **named: Any) -> None:
        receipt = getattr(entry.compiled_fw, "fx_graph_cache_info", [None])[0]
        if not isinstance(receipt, Receipt):
            return their_save(key, entry, *rest, **named)
        backward = entry.compiled_bw
        graphs = [part.fx_graph_cache_info[0].compiled for part in (entry.compiled_fw, backward) if part]
        ours = dataclasses.replace(
            entry,
            compiled_fw=_StoredGraph(),
            compiled_bw=backward and _StoredGraph(backward.backward_state_indices, backward.num_symints_saved_for_bw_),
            aot_joint_graph_str=None,
            aot_forward_graph_str=None,
            aot_backward_graph_str=None,
        )
        receipt.entries.save(entry.guards_expr, ours, graphs)

    autograd_cache.autograd_cache_key = make_key
    AOTAutogradCache._lookup = staticmethod(lookup)  # type: ignore[method-assign, assignment]
    AOTAutogradCache.save = staticmethod(save)  # type: ignore[method-assign, assignment]
    return True
