"""The kernels and fusions of an extension module as `torch.ops`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from .._native import Fusion, Kernel
from ._library import Backward, Rule, declared, define, define_composite, does_nothing

#: Whether each input is trained.
Flags = tuple[bool, ...]


def register(function: Kernel | Fusion, namespace: str) -> Callable[..., Any]:
    """Makes a kernel or a fusion `torch.ops.NAMESPACE.NAME`, and gives a function that calls it.

    A kernel fills its arguments, as it does in Rust. A fusion gives new tensors, and has gradients.
    """
    # Each extension module has classes of its own, so `isinstance` cannot tell.
    kind: str = function.__class__.__qualname__
    if kind == "Kernel":
        schema = f"({_inputs(function)}) -> ()"
        return define(namespace, function.__name__, schema, function, does_nothing)
    if kind != "Fusion":
        raise TypeError(f"register: `function` is a {kind}, not a kernel or a fusion")
    return _register_fusion(cast(Fusion, function), namespace)


def _register_fusion(fusion: Fusion, namespace: str) -> Callable[..., Any]:
    name, count = fusion.__name__, fusion.output_count

    @functools.cache
    def passes(trained: Flags) -> tuple[Fusion, Fusion]:
        # Without a fixed number of outputs, saved tensors could not be told from those.
        if count is None or not any(trained):
            return fusion, fusion.vjp(trained)
        return fusion.passes(trained)

    def gradients(backward: Backward, trained: list[bool], *inputs: object) -> list[Tensor | None]:
        return [
            None,
            *_placed(trained, backward_pass(trained, *inputs, [*backward.seeds, *backward.saved])),
        ]

    rule = Rule(gradients, differentiable=count)
    forward_pass = _operator(
        fusion, namespace, f"{name}_forward", lambda flags: passes(flags)[0], rule
    )
    backward_pass = _operator(
        fusion.vjp([]), namespace, f"{name}_backward", lambda flags: passes(flags)[1]
    )

    def outputs(*inputs: object) -> list[Tensor]:
        is_recorded = torch.is_grad_enabled()
        trained = [is_recorded and isinstance(x, Tensor) and x.requires_grad for x in inputs]
        return forward_pass(trained, *inputs)[:count]

    composite = define_composite(namespace, name, f"({_inputs(fusion)}) -> Tensor[]", outputs)

    def call(*positional: object, **named: object) -> Any:
        is_complete = not named and len(positional) == arity
        results = outputs(*positional) if is_complete else composite(*positional, **named)
        return results[0] if len(results) == 1 else tuple(results)

    arity = len(fusion.parameters)
    return call


def vjp_rule(fusion: Fusion, namespace: str) -> Rule:
    """The gradients of an operator that computes what a fusion does."""
    vjp = _operator(
        fusion.vjp([]), namespace, f"{fusion.__name__}_vjp", functools.cache(fusion.vjp)
    )

    def gradients(backward: Backward, *inputs: object) -> list[Tensor | None]:
        trained = [bool(needed) for needed in backward.needs]
        return _placed(trained, vjp(trained, *inputs, list(backward.seeds)))

    return Rule(gradients)


def gradient_operator(fusion: Fusion, namespace: str) -> Callable[..., list[Tensor]]:
    """A fusion that is itself the gradient of an operator."""
    return functools.partial(_operator(fusion, namespace, fusion.__name__, lambda _: fusion), [])


def _operator(
    like: Fusion,
    namespace: str,
    name: str,
    variant: Callable[[Flags], Fusion],
    rule: Rule | None = None,
) -> Callable[..., list[Tensor]]:
    """It takes the flags that choose a variant, and then the inputs of `like`. It gives a list."""

    def real(trained: list[bool], *arguments: object) -> list[Tensor]:
        outputs = variant(tuple(trained))(*arguments)
        return list(outputs) if isinstance(outputs, tuple) else [outputs]

    def fake(trained: list[bool], *arguments: object) -> list[Tensor]:
        inputs = [x for own in arguments for x in (own if isinstance(own, Sequence) else [own])]
        first = next(x for x in inputs if isinstance(x, Tensor))
        outputs = variant(tuple(trained)).outputs([_described(x) for x in inputs])
        return [first.new_empty(shape, dtype=getattr(torch, dtype)) for dtype, shape in outputs]

    return define(
        namespace, name, f"(bool[] trained_, {_inputs(like)}) -> Tensor[]", real, fake, rule
    )


def _placed(trained: Sequence[bool], gradients: list[Tensor]) -> list[Tensor | None]:
    found = iter(gradients)
    return [next(found) if is_trained else None for is_trained in trained]


def _inputs(function: Kernel | Fusion) -> str:
    return ", ".join(declared(kind, name) for name, kind in function.parameters)


def _described(x: object) -> object:
    if not isinstance(x, Tensor):
        return x
    return (str(x.dtype).removeprefix("torch."), x.shape, [_example(size) for size in x.shape])


def _example(size: int | torch.SymInt) -> int:
    """The value of a size in the call that is traced, with no guard on it."""
    if isinstance(size, int):
        return size
    # A size that depends on data has none. Any will do that does not broadcast.
    return 64 if size.node.hint is None else int(size.node.hint)
