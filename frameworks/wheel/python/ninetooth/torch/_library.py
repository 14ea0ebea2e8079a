"""Registers functions as `torch.ops`, with their schemas, fake kernels and gradients."""

import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils import _pytree

from .._launch import Array, F, Pair, T, Target, shapes_only
from ..ops import Quantised


@dataclass
class Backward:
    """What a rule gets, before the operator's inputs."""

    #: The gradient of each output that has one.
    seeds: Sequence[Tensor]
    #: The outputs after those, or all of them for a rule that `saves_outputs`.
    saved: Sequence[Tensor]
    #: Whether each input needs a gradient.
    needs: Sequence[object]

    @property
    def seed(self) -> Tensor:
        return self.seeds[0]


@dataclass
class Rule:
    """The gradients of an operator's first inputs, and what must be saved for them."""

    gradients: Callable[..., Sequence[object]]
    saves_inputs: bool = True
    saves_outputs: bool = False
    #: How many of the outputs have a gradient, if not all.
    differentiable: int | None = None


#: The type in a schema of each annotation. An output is a `T`.
TYPES: dict[object, str] = {
    T: "Tensor",
    Array: "Tensor",
    Array | None: "Tensor?",
    Sequence[T]: "Tensor[]",  # type: ignore[valid-type]
    Target: "Tensor!",
    Quantised: "int",
    Pair: "int[2]",
    Pair | None: "int[2]?",
    bool: "bool",
    int: "int",
    int | None: "int?",
    float: "float",
    float | None: "float?",
    str: "str",
    str | None: "str?",
}


@functools.cache
def library_of(namespace: str) -> torch.library.Library:
    """It is kept, since its operators go when it does."""
    return torch.library.Library(namespace, "FRAGMENT")


def declared(kind: str, name: str) -> str:
    """A parameter of a schema. Each one that is written gets an alias set of its own."""
    return f"{kind.replace('!', f'({name}!)')} {name}"


def define(
    namespace: str,
    name: str,
    schema: str,
    real: Callable[..., object],
    fake: Callable[..., object],
    rule: Rule | None = None,
) -> Callable[..., Any]:
    """An operator that writes none of its inputs has `rule`, or else refuses its gradient."""
    library, qualified = library_of(namespace), f"{namespace}::{name}"
    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(qualified, fake, lib=library)
    if "!" not in schema:
        _add_gradient(library, qualified, rule or _refusal(qualified))
    return _found(namespace, name)


def define_composite(
    namespace: str, name: str, schema: str, function: Callable[..., object]
) -> Callable[..., Any]:
    """An operator that only calls others, and so has their fake kernels and gradients."""
    library = library_of(namespace)
    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, function, "CompositeImplicitAutograd")
    return _found(namespace, name)


def _found(namespace: str, name: str) -> Callable[..., Any]:
    packet, _, overload = name.partition(".")
    overloads = getattr(getattr(torch.ops, namespace), packet)
    return cast(Callable[..., Any], getattr(overloads, overload or "default"))


def _refusal(name: str) -> Rule:
    def refuse(*_: object) -> Sequence[object]:
        raise NotImplementedError(f"{name} has no gradient: detach its inputs")

    return Rule(refuse, saves_inputs=False)


def _add_gradient(library: torch.library.Library, name: str, rule: Rule) -> None:
    def save(ctx: Any, inputs: tuple[object, ...], output: object) -> None:
        outputs = _pytree.tree_leaves(output)
        count = len(outputs[: rule.differentiable])
        ctx.mark_non_differentiable(*outputs[count:])
        # Otherwise autograd would fill a tensor of zeros for each output that is only saved.
        ctx.set_materialize_grads(False)
        ctx.layouts = [(y.shape, y.dtype, y.device) for y in outputs[:count]]
        saved = (
            inputs if rule.saves_inputs else (),
            outputs if rule.saves_outputs else outputs[count:],
        )
        leaves, ctx.structure = _pytree.tree_flatten(saved)
        ctx.save_for_backward(*(leaf if isinstance(leaf, Tensor) else None for leaf in leaves))
        ctx.others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def backward(ctx: Any, *seeds: object) -> tuple[object, ...]:
        pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
        leaves = [other if tensor is None else tensor for tensor, other in pairs]
        inputs, outputs = _pytree.tree_unflatten(leaves, ctx.structure)
        # The dispatcher leaves out the last arguments if they have their defaults.
        given = ctx.needs_input_grad
        needs = [*given, *[False] * (len(inputs) - len(given))]
        dense = [
            torch.zeros(shape, dtype=dtype, device=device) if seed is None else seed
            for seed, (shape, dtype, device) in zip(
                _pytree.tree_leaves(seeds), ctx.layouts, strict=False
            )
        ]
        gradients = rule.gradients(Backward(dense, outputs, needs), *inputs)
        gradients = [*gradients, *[None] * len(given)]
        return tuple(
            gradient if needed else None for gradient, needed in zip(gradients, given, strict=False)
        )

    torch.library.register_autograd(name, backward, setup_context=save, lib=library)


def operator(function: F, rule: Rule | None = None) -> F:
    """Registers an operator of `ninetooth.ops`, and its overload `out` if it has that parameter."""
    name, types = function.__name__, typing.get_type_hints(function, include_extras=True)
    inputs = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name != "out":
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            inputs.append(declared(TYPES[types[parameter.name]], parameter.name) + default)
    outputs = len(typing.get_args(types["return"])) or int(types["return"] is T)
    handles = [place for place, kind in enumerate(types.values()) if kind is Quantised]

    def with_objects(*arguments: object, **named: object) -> object:
        objects = list(arguments)
        for place in handles:
            objects[place] = Quantised._by_handle.get(cast(int, objects[place]))
        return function(*objects, **named)

    has_objects = bool(handles) or "dtype" in types
    real = with_objects if handles else function

    def fake(*arguments: object) -> object:
        with shapes_only():
            return real(*arguments)

    def into(*arguments: object, out: object) -> None:
        real(*arguments, out=out)

    returned = "Tensor" if outputs == 1 else f"({', '.join(['Tensor'] * outputs)})"
    allocating = define("ninetooth", name, f"({', '.join(inputs)}) -> {returned}", real, fake, rule)
    filling = None
    if outputs:
        out = declared("Tensor!" if outputs == 1 else "Tensor![]", "out")
        schema = f"({', '.join(inputs)}, *, {out}) -> ()"
        filling = define("ninetooth", f"{name}.out", schema, into, does_nothing)

    @functools.wraps(function)
    def call(*arguments: object, **named: object) -> object:
        if has_objects:
            arguments = tuple(_for_schema(argument) for argument in arguments)
            named = {key: _for_schema(argument) for key, argument in named.items()}
        out = named.pop("out", None) if filling else None
        if filling is None or out is None:
            return allocating(*arguments, **named)
        filling(*arguments, **named, out=out)
        return out

    call.__module__ = "ninetooth.torch"
    return cast(F, call)


def does_nothing(*arguments: object, **named: object) -> None:
    """The fake kernel of an operator that only writes to its arguments."""


def _for_schema(argument: object) -> object:
    if isinstance(argument, torch.dtype):
        return str(argument).removeprefix("torch.")
    return argument._handle if isinstance(argument, Quantised) else argument
