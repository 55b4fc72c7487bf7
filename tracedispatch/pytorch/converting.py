"""An exported graph as a `Program`, whose steps hold no tensors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from tracedispatch.dispatch.operator import definitions
from tracedispatch.pytorch import containers, control_flow, markers, scalars
from tracedispatch.pytorch.errors import Site, UnsupportedTorchError
from tracedispatch.pytorch.exporting import Capture, name_of
from tracedispatch.pytorch.grouping import group_queries
from tracedispatch.pytorch.overflow import Bounds
from tracedispatch.pytorch.program import Program, Ref, Step, missing, refs_in
from tracedispatch.pytorch.tensors import exact_dtype, jax_dtype, to_numpy
from tracedispatch.pytorch.watching import SITE
from tracedispatch.tools.taps import tap_submodule

_aten, _higher = torch.ops.aten, torch.ops.higher_order
_POINTWISE = frozenset(f"aten::{name}" for name in "_to_copy alias detach gelu hardswish leaky_relu".split())
"""Those that PyTorch does not tag as such."""
_PLACEMENTS = (torch.device, torch.layout, torch.memory_format)


class Converted:
    """One signature of a module, ready to run."""

    def __init__(self, capture: Capture) -> None:
        exported, self.outputs, self.warnings = capture.exported, capture.outputs, capture.warnings
        containers.register_classes(self.outputs.containers)
        specs, module = exported.graph_signature, exported.graph_module
        by_name = {node.name: node for node in module.graph.find_nodes(op="placeholder")}
        inputs = [by_name[each.arg.name] for each in specs.input_specs if each.kind is InputKind.USER_INPUT]
        constants = {
            by_name[each.arg.name]: exported.constants[each.target]
            for each in specs.input_specs
            if each.kind is InputKind.CONSTANT_TENSOR
        }
        tokens = [by_name[each.arg.name] for each in specs.input_specs if each.kind is InputKind.TOKEN]
        written = [each for each in specs.output_specs if each.kind is OutputKind.USER_INPUT_MUTATION]
        self.written = [inputs.index(by_name[each.target]) for each in written]
        """The variables that are changed in place. Their new values are the first outputs."""
        kinds = [each.kind for each in specs.output_specs]
        if set(kinds) - {OutputKind.USER_INPUT_MUTATION, OutputKind.USER_OUTPUT} or tokens:
            raise UnsupportedTorchError(
                "The module has a side effect: it prints a tensor, or changes one that is not a parameter, "
                "a buffer or an argument. Register such a tensor with register_buffer."
            )
        group_queries(module.graph)
        self.program = _Converter(capture, module, constants).program(inputs)
        varying = [each.varying for each in capture.signature.types]
        self.conditions = scalars.SizeConditions([node.meta["val"] for node in inputs], varying)


class _Converter:
    def __init__(self, capture: Capture, module: Any, constants: dict[Node, torch.Tensor]) -> None:
        self._capture, self._module, self._constants = capture, module, constants
        self._numbers = {node: number for number, node in enumerate(module.graph.nodes)}
        self._bounds, self._site = Bounds(), Site()
        self._backward: dict[int, Step] = {}
        """The steps that depend on a cotangent, and so run only in a backward pass."""

    def program(self, inputs: Sequence[Node]) -> Program:
        steps = []
        for node in self._module.graph.nodes:
            if node in inputs:
                self._bounds.add_input(node)
            elif node in self._constants or (
                node.op == "call_function" and node.target not in scalars.IGNORED
            ):
                step = self._step(node)
                reads = refs_in((step.args, [*step.keywords.values()]))
                if node.target is markers.cotangent or any(number in self._backward for number in reads):
                    self._backward[step.number] = step
                else:
                    steps.append(step)
        outputs = self._value(self._module.graph.output_node().args[0])
        outputs = outputs if isinstance(outputs, list) else [outputs]  # a loop's condition gives one value
        return Program([self._numbers[node] for node in inputs], steps, outputs)

    def _value(self, value: Any) -> Any:
        if isinstance(value, Node):
            return Ref(self._numbers[value])
        if isinstance(value, (list, tuple)):
            return [*map(self._value, value)]
        if isinstance(value, torch.dtype):
            return jax_dtype(value)
        return None if isinstance(value, _PLACEMENTS) else value

    def _step(self, node: Node) -> Step:
        if (number := node.meta.get("custom", {}).get(SITE)) is not None:
            self._site = self._capture.watcher.sites[number]
        site = self._site if self._site.line else self._site._replace(traceback=None)
        step = Step(self._numbers[node], name_of(node.target), None, (), {}, site)
        if node in self._constants:
            return self._constant(node, step)
        if isinstance(example := node.meta.get("val"), torch.Tensor):
            shape = tuple(size if isinstance(size, int) else None for size in example.shape)
            step = step._replace(shape=shape, dtype=jax_dtype(example.dtype))
        check = self._bounds.check_for(node)
        if (special := self._special(node)) is not None:
            if check and isinstance(example, torch.SymInt) and jax_dtype(torch.int64) == jnp.int32:
                step = step._replace(name=f"python::{node.target.__name__}", check=check)
            return step._replace(fn=special[0], args=tuple(special[1]))
        if not isinstance(node.target, torch._ops.OpOverload):
            raise UnsupportedTorchError(
                f"td.from_torch does not support {node.target}, which is called in {site}."
            )
        if step.name not in definitions:
            is_part = node.target.namespace == "prims"  # of a decomposition that leads nowhere
            called = node.meta.get("original_aten", node.target) if is_part else node.target
            raise missing(name_of(called), site, str(called._schema))
        args, keywords = self._arguments(node, step.name)
        tags, has_shape = node.target.tags, step.shape is None or None not in step.shape
        draws = torch.Tag.nondeterministic_seeded in tags and keywords.get("dropout_p", 1) != 0
        is_pure = has_shape and not draws and all(map(_is_tensors, args)) and not _selects(node)
        step = step._replace(
            args=args,
            keywords=keywords,
            draws=draws,
            is_pure=is_pure,
            is_pointwise=torch.Tag.pointwise in tags or step.name in _POINTWISE,
        )
        if node.target is _aten.as_strided.default:
            return self._strided(node, step)
        if node.target is _aten.view.dtype:
            self._check_width(node, site)
        return step._replace(check=check if step.dtype == jnp.int32 else None)

    def _constant(self, node: Node, step: Step) -> Step:
        tensor, name = self._constants[node], f"A tensor that is used in {step.site}"
        if tensor.is_meta or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise UnsupportedTorchError(f"{name} has no values, and is not a parameter or a buffer.")
        self._bounds.add_input(node, values := to_numpy(tensor, name))
        return step._replace(name="a constant", fn=functools.partial(jnp.asarray, values))

    def _arguments(self, node: Node, name: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """As a kernel gets them: the arrays by position, and all the others by name."""
        given = []
        for at, argument in enumerate(node.target._schema.arguments):
            # The default of a dtype is a number, which stands for the dtype that the result has.
            default = None if argument.name == "dtype" else argument.default_value
            given.append(node.args[at] if at < len(node.args) else node.kwargs.get(argument.name, default))
        schema = definitions[name][-1].schema
        if len(schema.arguments) != len(given):
            raise TypeError(f"{schema} does not have the arguments of PyTorch's {node.target._schema}")
        pairs = [*zip(schema.arguments, map(self._value, given))]
        frozen = lambda value: tuple(value) if isinstance(value, list) else value
        keywords = {each.name or "": frozen(value) for each, value in pairs if not each.holds_arrays}
        return tuple(value for each, value in pairs if each.holds_arrays), keywords

    def _special(self, node: Node) -> tuple[Callable[..., Any], Sequence[Any]] | None:
        """The function and the arguments of a node that is no operator of the dispatcher's."""
        target, args = node.target, node.args
        if target is _higher.cond:
            return control_flow.cond, [*map(self._body, args[1:3]), *self._value((args[0], args[3]))]
        if target is _higher.while_loop:
            return control_flow.while_loop, [*map(self._body, args[:2]), *self._value(args[2:])]
        if target is markers.with_backward:
            return self._with_backward(*self._value(args))
        if target is markers.tap:
            return functools.partial(_tap, *self._capture.watcher.taps[args[1]]), self._value(args[:1])
        if target is markers.without_backward:
            return _without_backward(f"{args[2]}. It is called in {self._site}."), self._value(args[:2])
        fn = scalars.FUNCTIONS.get(target) or _MARKERS.get(target)
        return None if fn is None else (fn, self._value((*args, *node.kwargs.values())))

    def _body(self, node: Node) -> Program:
        module = getattr(self._module, node.target)
        return _Converter(self._capture, module, {}).program(module.graph.find_nodes(op="placeholder"))

    def _with_backward(self, output: Ref, inputs: list[Ref], cotangent: Ref, gradients: list[Ref]) -> Any:
        needed, steps = set(refs_in(gradients)), []
        for step in reversed(self._backward.values()):
            if step.number in needed and step.number != cotangent.number:
                steps.append(step)
                needed.update(refs_in((step.args, [*step.keywords.values()])))
        saved = sorted(needed - self._backward.keys())
        backward = Program([cotangent.number, *saved], steps[::-1], gradients)
        return functools.partial(_custom_gradient, backward), (output, inputs, [*map(Ref, saved)])

    def _strided(self, node: Node, step: Step) -> Step:
        """`as_strided` reads the storage of its operand, which may be a view of part of another tensor."""
        base = view = node.args[0]
        while base.target is operator.getitem or getattr(base.target, "is_view", False):
            if base.target is operator.getitem and not getattr(base.args[0].target, "is_view", False):
                break
            base = base.args[0]
        example = base.meta["val"]
        if example.dtype != view.meta[
            "val"
        ].dtype or not torch._prims_common.is_non_overlapping_and_dense_or_false(example):
            raise UnsupportedTorchError(
                f"td.from_torch cannot tell what aten::as_strided reads in {step.site}."
            )
        order, offset = example.dim_order(), step.keywords["storage_offset"]
        offset = view.meta["val"].storage_offset() if offset is None else offset
        read = lambda x, **keywords: definitions[step.name][-1](x.transpose(order), **keywords)
        return step._replace(
            fn=read, args=(self._value(base),), keywords=step.keywords | {"storage_offset": offset}
        )

    def _check_width(self, node: Node, site: Site) -> None:
        dtypes = node.args[0].meta["val"].dtype, node.meta["val"].dtype
        if any(exact_dtype(each) != jax_dtype(each) for each in dtypes):
            raise UnsupportedTorchError(
                f"aten::view.dtype of 64-bit values in {site} needs JAX's 64-bit mode."
            )


def _is_tensors(value: Any) -> bool:
    """Export passes a Python number for a tensor, as in `x + 1`."""
    return all(map(_is_tensors, value)) if type(value) is list else value is None or type(value) is Ref


def _selects(node: Node) -> bool:
    return node.target is _aten.index_put.default and any(
        each is not None and each.meta["val"].dtype == torch.bool for each in node.args[1]
    )


@jax.custom_jvp
def _straight_through(old: Array, new: Array) -> Array:
    return new


_straight_through.defjvp(lambda primals, tangents: (primals[1], tangents[0]))
_MARKERS: dict[Any, Callable[..., Any]] = {
    markers.stop_gradient: lax.stop_gradient,
    markers.straight_through: _straight_through,
    markers.cotangent: lambda output: output,
}


def _custom_gradient(backward: Program, output: Array, inputs: list[Array], saved: list[Any]) -> Array:
    is_array = lambda x: isinstance(x, jax.Array)
    others = [None if is_array(x) else x for x in saved]

    def pull_back(arrays: list[Any], cotangent: Array) -> Any:
        return None, backward(cotangent, *(x if y is None else y for x, y in zip(others, arrays))), None

    identity = jax.custom_vjp(lambda output, inputs, arrays: output)
    identity.defvjp(lambda output, inputs, arrays: (output, arrays), pull_back)
    return identity(lax.stop_gradient(output), inputs, [x if is_array(x) else None for x in saved])


def _without_backward(why: str) -> Callable[..., Array]:
    def refuse(*_: Any) -> Any:
        raise UnsupportedTorchError(why)

    identity = jax.custom_vjp(lambda output, inputs: output)
    identity.defvjp(lambda output, inputs: (output, None), refuse)
    return identity


def _tap(path: str, is_input: bool, template: containers.Template, arrays: list[Array]) -> list[Array]:
    containers.register_classes(template)
    value = containers.unflatten(template, arrays)
    tapped = tap_submodule(path.replace(".", "/"), value, is_input=is_input)
    # JAX may have rebuilt a dict with its keys sorted, so the arrays are matched by their paths.
    by_path = dict(jax.tree.leaves_with_path(tapped))
    paths = {id(x): path for path, x in jax.tree.leaves_with_path(value)}
    return [by_path[paths[id(x)]] for x in arrays]
