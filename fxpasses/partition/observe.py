"""Run nodes on fake tensors, to learn missing values and what modules and torch functions do inside."""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from fxpasses.compat.fake_tensors import FakeTensor, FakeTensorMode, TorchDispatchMode, faking, forget_constant
from fxpasses.compat.fx_modules import flatten_inputs, is_input_check
from fxpasses.compat.operators import HigherOrderOperator, OpOverload
from fxpasses.compat.pytrees import tree_map_only
from fxpasses.compat.symbolic_sizes import new_fake_mode
from fxpasses.diagnostics.wording import first_line_of
from fxpasses.errors import OptionError
from fxpasses.graphs.nodes import attribute, storages
from fxpasses.ops.facts import OpCall, op_facts
from fxpasses.partition.calls import calls_of, changes_host_state, is_python_operator, is_torch_function
from fxpasses.partition.facts import UNKNOWN, Facts, Observation, bodies, stored_value, tensors

log = logging.getLogger(__name__)


def gather_facts(gm: fx.GraphModule, example_inputs: Sequence[Any] | None) -> Facts:
    """Learn what can be learnt about a graph, without changing it or running a real kernel."""
    facts = Facts()
    placeholders = gm.graph.find_nodes(op="placeholder")
    inputs = tensors([stored_value(node) for node in placeholders])
    modes = {tensor.fake_mode for tensor in inputs if isinstance(tensor, FakeTensor)}
    # make_fx on real tensors makes each value in a mode of its own, and so forgets which of them overlap.
    facts.knows_input_aliasing = len(modes) <= 1 and all(stored_value(node) is not UNKNOWN for node in placeholders)
    mode = next(iter(modes), None)
    start_over = False
    if example_inputs is not None:
        facts.examples = _bind(gm, placeholders, example_inputs)
        used = (node for node in gm.graph.nodes if node.users)
        start_over = not facts.knows_input_aliasing or any(stored_value(node) is UNKNOWN for node in used)
        facts.knows_input_aliasing = True
    if start_over:
        given = tensors(list(facts.examples.values()))
        mode = next((t.fake_mode for t in given if isinstance(t, FakeTensor)), None) or new_fake_mode()
    if mode is not None:
        _Runner(facts, mode).walk(gm.graph, start_over)
    return facts


def _bind(gm: fx.GraphModule, placeholders: list[fx.Node], example_inputs: Sequence[Any]) -> dict[fx.Node, Any]:
    if isinstance(example_inputs, torch.Tensor):
        example_inputs = (example_inputs,)
    if not isinstance(example_inputs, (tuple, list)):
        raise OptionError(
            f"example_inputs must be a tuple of the graph's positional arguments, not {type(example_inputs).__name__}."
        )
    given = flatten_inputs(gm.graph, example_inputs)
    remaining, bound = list(given), {}
    for node in placeholders:
        if str(node.target).startswith("**"):
            bound[node] = dict[str, Any]()
        elif str(node.target).startswith("*"):
            bound[node], remaining = tuple(remaining), []  # type: ignore[assignment]
        elif remaining or node.args:
            bound[node] = remaining.pop(0) if remaining else node.args[0]  # type: ignore[assignment]
    if remaining or len(bound) < len(placeholders):
        names = ", ".join(node.name for node in placeholders)
        raise OptionError(f"example_inputs has {len(given)} values, but the graph takes {len(placeholders)}: {names}.")
    return bound


class _Runner:
    def __init__(self, facts: Facts, mode: FakeTensorMode) -> None:
        self.facts, self.mode = facts, mode
        self.live: dict[fx.Node, Any] = {}  # results as later nodes see them, after any `t_()` or `resize_()`

    def walk(self, graph: fx.Graph, start_over: bool) -> None:
        facts = self.facts
        for node in graph.nodes:
            value = UNKNOWN if start_over else stored_value(node)
            facts.values[node] = value
            if node.op == "placeholder" and start_over:
                self.keep(node, self.to_fake(facts.examples[node]))
            elif node.op == "get_attr" and (start_over or "val" not in node.meta):
                fetched = attribute(node)
                facts.values[node] = self.to_fake(fetched) if isinstance(fetched, torch.Tensor) else fetched
            elif node.op.startswith("call") and not is_input_check(node):
                if self.worth_running(node, value, start_over):
                    self.run(node)
                for body in bodies(node):
                    self.walk(body.graph, start_over=False)

    def worth_running(self, node: fx.Node, value: Any, start_over: bool) -> bool:
        target = node.target
        if isinstance(target, OpOverload):
            useful = value is UNKNOWN or op_facts(target).composite
        elif isinstance(target, HigherOrderOperator) or self.facts.tuple_behind(node):
            useful = value is UNKNOWN
        elif node.op == "call_function" and not (is_torch_function(target) or is_python_operator(target)):
            useful = start_over  # the user's own Python runs only if they gave example inputs for that purpose
        else:
            involved = [value, *map(self.facts.value, node.all_input_nodes)]
            useful = value is UNKNOWN or bool(tensors(involved))
        if not useful or changes_host_state(node):
            return False
        if target in (operator.setitem, "append", "extend") and isinstance(
            self.facts.value(node.all_input_nodes[0]), list
        ):
            return False  # running it would change the list, where no recorder sees it
        return all(self.facts.value(argument) is not UNKNOWN for argument in node.all_input_nodes)

    def run(self, node: fx.Node) -> None:
        recorder, functions = _OpRecorder(self.to_fake), _FunctionRecorder()
        try:
            state = self.state_of(node)
            inputs = {n: self.live.get(n, UNKNOWN) for n in node.all_input_nodes}
            inputs = {n: self.snapshot(self.facts.value(n)) if v is UNKNOWN else v for n, v in inputs.items()}
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), inputs.__getitem__)
            with faking(self.mode):
                if isinstance(node.target, HigherOrderOperator):  # these refuse modes that they do not know
                    self.keep(node, node.target(*args, **kwargs))
                    return
                with recorder, functions:
                    result = _invoke(node, state, args, kwargs)
        except Exception as error:  # whatever went wrong, the node is then treated as one that nothing is known about
            log.debug("Could not run %s on fake tensors", node.name, exc_info=True)
            self.facts.failures[node] = f"{type(error).__name__}: {first_line_of(error)}"
            return
        written, returned = storages([call.written() for call in recorder.calls]), storages(result)
        self.facts.observed[node] = Observation(
            calls=tuple(recorder.calls),
            entered=() if self.facts.declared(node) else tuple(functions.calls),
            written=tuple(n for n, value in inputs.items() if storages(value) & written),
            aliased=tuple(n for n, value in inputs.items() if storages(value) & returned),
            writes_state=bool(storages(state) & written),
        )
        if self.facts.values[node] is UNKNOWN:
            self.keep(node, result)

    def keep(self, node: fx.Node, value: Any) -> None:
        for tensor in tensors(value):
            forget_constant(tensor)
        self.live[node] = value
        self.facts.values[node] = self.snapshot(value)

    def state_of(self, node: fx.Node) -> dict[str, torch.Tensor]:
        if node.op != "call_module":
            return {}
        module = attribute(node)
        return {name: self.to_fake(t) for name, t in (*module.named_parameters(), *module.named_buffers())}

    def to_fake(self, value: Any) -> Any:
        def convert(tensor: torch.Tensor) -> torch.Tensor:
            is_fake = isinstance(tensor, FakeTensor)
            return tensor if is_fake else self.mode.from_tensor(tensor, static_shapes=True)

        return self.snapshot(_map_tensors(convert, value))

    def snapshot(self, value: Any) -> Any:
        """The same storages behind new tensors, so that in-place changes of shape leave the original alone."""
        return _map_tensors(lambda tensor: forget_constant(tensor.detach()), value)


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    return tree_map_only(torch.Tensor, function, value) if tensors(value) else value


def _invoke(node: fx.Node, state: dict[str, torch.Tensor], args: Any, kwargs: Any) -> Any:
    if node.op == "call_module":
        return torch.func.functional_call(attribute(node), state, tuple(args), dict(kwargs))
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


class _OpRecorder(TorchDispatchMode):
    def __init__(self, to_fake: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.to_fake = to_fake
        self.calls: list[OpCall] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first op imports Dynamo, and with it Triton

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":  # a fake tensor being asked for its device
            return func(*args, **kwargs)
        if func.namespace == "aten" and op_facts(func).composite and op_facts(func).launches:
            with self:  # autograd would have taken it apart, but inference tensors skip autograd
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        self.calls.append(call := OpCall(func, args, kwargs))
        if not all(isinstance(tensor, FakeTensor) for tensor in tensors(call.written())):
            # The user's code closes over a real tensor, and fake mode would really run `count.add_(1)` on it.
            args, kwargs = _map_tensors(self.to_fake, (args, kwargs))
        return func(*args, **kwargs)


class _FunctionRecorder(TorchFunctionMode):
    """Sees composite ops such as `aten::linear`, which are gone by the time they reach the dispatcher."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[OpCall] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += [call for call in calls_of(func, args, kwargs or {}) if call.facts.composite]
        return func(*args, **(kwargs or {}))
