"""Watches the ATen operations of one step and turns each into nodes, or refuses it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from longlag.engine.aten import COMPOSITES, ELEMENTWISE, MOVES, axes
from longlag.engine.constants import ConstantRecorder, aliases
from longlag.engine.graph import Unsupported
from longlag.engine.rows import Rows

_FILLS = {"zeros_like": 0, "ones_like": 1, "empty_like": 0, "zero": 0}
_FACTORIES = ("new_zeros", "new_ones", "new_full", "new_empty")
_COPIES = ("_to_copy", "copy")


class NoEscapes(TorchFunctionMode):
    """Refuses the tensor methods that never reach ATen, so that a trace would miss them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("tolist", "numpy", "__array__", "register_hook", "retain_grad"):
            raise Unsupported(f"{name} cannot be fused: it leaves torch's operations")
        return func(*args, **(kwargs or {}))


class Lowering(TorchDispatchMode):
    """Runs each operation for real, and mirrors it in `rows` or `constants`."""

    def __init__(self, rows: Rows, constants: ConstantRecorder, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self._rows = rows
        self._constants = constants
        self._read_only = [*arguments, *constants.tensors]
        # Further results, such as layer norm's mean, that only autograd looks at.
        self._extras: dict[int, Tensor] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch._dynamo, which takes longer than all the rest

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._dispatch(func, args, kwargs or {})
        except Unsupported as error:
            if " cannot be fused: " in str(error):
                raise
            raise Unsupported(f"{func.overloadpacket} cannot be fused: {error}") from None

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
            with self:
                return func.decompose(*args, **kwargs)
        if name == "detach" and id(args[0]) in self._extras:
            return func(*args)
        self._refuse_effects(func, args, kwargs)
        if name in _FACTORIES and args[0] in self._rows:
            template = {"dtype": args[0].dtype, "device": args[0].device}
            with self:
                return getattr(torch, name.removeprefix("new_").replace("empty", "zeros"))(
                    *args[1:], **template | kwargs
                )
        if not any(leaf in self._rows for leaf in tree_leaves((args, kwargs))):
            result = func(*args, **kwargs)
            self._constants.record(func, args, kwargs, result)
            return result
        if func._schema.is_mutable:
            return self._in_place(func, args, kwargs)
        result = func(*args, **kwargs)
        if name in MOVES and torch.is_grad_enabled():
            self._move(func, args, kwargs, result)
            return result
        first, *extras = tree_leaves(result)
        self._extras.update((id(extra), extra) for extra in extras)
        labels = self._labels(name, func, args, kwargs, first)
        if first.dtype not in (torch.float32, torch.bool):
            raise Unsupported(f"it gives {first.dtype}, and kernels compute in float32")
        self._rows.store(first, labels)
        if not torch.is_grad_enabled():
            self._rows.store(first, self._rows.elementwise(ELEMENTWISE["detach"], [first], first.shape))
        return result

    def _refuse_effects(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Unsupported("it draws random numbers")
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            # Indexing by constant integers has a fixed shape; by a mask or by data it has not.
            indices = [i for i in args[1] if i is not None] if func is torch.ops.aten.index.Tensor else None
            if indices is None or any(i in self._rows or i.dtype == torch.bool for i in indices):
                raise Unsupported("Python reads a tensor's value, or a shape depends on one; use torch.where")
        if "batch_norm" in func.name() and any(arg is True for arg in args):
            raise Unsupported("it mixes the samples of a batch")
        if func._schema.is_mutable:
            if "out" in kwargs or not isinstance(args[0], Tensor):
                raise Unsupported("it writes to its arguments")
            if any(aliases(args[0], tensor) for tensor in self._read_only):
                raise Unsupported("it changes a parameter, a buffer, the input or the old state in place")

    def _twin(self, tensor: Tensor) -> Tensor:
        if tensor in self._rows:
            return self._rows[tensor]
        samples = self._rows.batch_first(tensor.shape)
        return self._rows.label(self._rows.node(tensor, samples), samples)

    def _move(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        moved = func(*tree_map_only(Tensor, self._twin, args), **kwargs)
        for tensor, twin in zip(tree_leaves(result), tree_leaves(moved), strict=True):
            self._rows[tensor] = twin

    def _in_place(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        target, name = args[0], func.overloadpacket.__name__.removesuffix("_")
        if not hasattr(torch.ops.aten, name) or not torch.is_grad_enabled():
            raise Unsupported("it works in place, without gradients or with no other form")
        if target not in self._rows and (base := target._base) is not None:
            # As in `out = torch.zeros(batch, width); out[:, :half] = ...`.
            self._rows.store(base, self._twin(base))
            self._rows[target] = self._rows[base].as_strided(
                target.shape, target.stride(), target.storage_offset()
            )
        with self:
            value = getattr(torch.ops.aten, name)(*args, **kwargs)
        if name in MOVES:
            self._rows[target] = self._rows[value]
        else:
            self._rows.store(target, self._rows[value])
        return func(*args, **kwargs)

    def _labels(self, name: str, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Tensor:
        rows = self._rows
        if name in COMPOSITES:
            with self:
                value = COMPOSITES[name](*args, **kwargs)
            if value is not None:
                return rows[tree_leaves(value)[0]]
        if name in ELEMENTWISE and not kwargs.get("rounding_mode"):
            build: Callable[..., Any] = ELEMENTWISE[name]
            if result.dtype == torch.bool and name == "add":
                build = ELEMENTWISE["logical_or"]
            return rows.elementwise(build, args, result.shape)
        if name in _COPIES:
            source = args[name == "copy"]
            cast = ELEMENTWISE["ne"] if result.dtype == torch.bool else lambda value, _: value
            return rows.elementwise(
                lambda _, value, zero: cast(value, zero), [args[0], source, 0], result.shape
            )
        if name in _FILLS or name in ("full_like", "fill"):
            fill = _FILLS[name] if name in _FILLS else args[1]
            return rows.elementwise(lambda _, value: value, [args[0], fill], result.shape)
        if name in ("sum", "amax"):
            dims = axes(args[0], args[1] if len(args) > 1 else None)
            return rows.reduce(name.removeprefix("a"), args[0], dims)
        if name in ("mm", "bmm"):
            return self._multiply(*args)
        raise Unsupported("no kernel operation corresponds to it")

    def _multiply(self, a: Tensor, b: Tensor) -> Tensor:
        if b not in self._rows:
            return self._rows.multiply(a, b)
        with self:
            if a not in self._rows:
                a, b = b.transpose(-1, -2), a.transpose(-1, -2)
            else:
                return self._rows[(a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)]
        return self._rows.multiply(a, b).transpose(-1, -2)
