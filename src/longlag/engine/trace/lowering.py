"""Watches the ATen operations of one step and turns each into nodes, or refuses it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from longlag.engine.graph import Unsupported, row
from longlag.engine.trace import noise
from longlag.engine.trace.aten import COMPOSITES, ELEMENTWISE, INDEXING, REARRANGEMENTS, axes
from longlag.engine.trace.constants import ConstantRecorder, aliases
from longlag.engine.trace.labels import Labels, Samples
from longlag.nested import leaves, map_only

_FILLS = {"zeros_like": 0, "ones_like": 1, "empty_like": 0, "zero": 0}
_FACTORIES = ("new_zeros", "new_ones", "new_full", "new_empty")
_COPIES = ("_to_copy", "copy")
_ESCAPES = ("tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "register_hook", "retain_grad")
# These differ between the first step and the others.
_AUTOGRAD_FACTS = ("requires_grad", "grad_fn", "is_leaf")
# A sample with more rows than this, or with narrower ones, is multiplied element by element.
_MOST_ROWS, _NARROWEST = 16, 4


class NoEscapes(TorchFunctionMode):
    """Refuses the tensor methods that never reach ATen, so that a trace would miss them."""

    def __init__(self, labels: Labels) -> None:
        super().__init__()
        self._labels = labels

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in _ESCAPES or (name in _AUTOGRAD_FACTS and args[0] in self._labels):
            raise Unsupported(f"{name} cannot be fused: it leaves torch's operations")
        return func(*args, **(kwargs or {}))


class Lowering(TorchDispatchMode):
    """Runs each operation for real, and mirrors it in `labels` or `constants`."""

    def __init__(self, labels: Labels, constants: ConstantRecorder, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.draws: list[noise.Draw] = []
        self._labels = labels
        self._constants = constants
        self._read_only = [*arguments, *constants.tensors]
        self._with_gradients = torch.is_grad_enabled()
        # Further results, such as layer norm's mean, that only autograd looks at.
        self._extras: dict[int, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._dispatch(func, args, kwargs or {})
        except Unsupported as error:
            if " cannot be fused: " in str(error):
                raise
            raise Unsupported(f"{func.overloadpacket} cannot be fused: {error}") from None

    def _stopped(self) -> bool:
        """Whether the step itself has switched gradients off."""
        return self._with_gradients and not torch.is_grad_enabled()

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, labels = func.overloadpacket.__name__, self._labels
        if name == "detach" and id(args[0]) in self._extras:
            return func(*args)
        with self:
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        self._refuse_effects(func, args, kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
            return self._draw(name, func, args, kwargs)
        if name in _FACTORIES and args[0] in labels:
            template = {"dtype": args[0].dtype, "device": args[0].device}
            with self:
                return getattr(torch, name.removeprefix("new_").replace("empty", "zeros"))(
                    *args[1:], **template | kwargs
                )
        if not any(leaf in labels for leaf in leaves((args, kwargs))):
            return self._constants.record(func, args, kwargs, func(*args, **kwargs))
        if func._schema.is_mutable:
            return self._in_place(func, args, kwargs)
        result = func(*args, **kwargs)
        first, *extras = leaves(result)
        if first.dtype not in (self._constants.like.dtype, torch.float32, torch.bool):
            raise Unsupported(f"it gives {first.dtype}, and the state is {self._constants.like.dtype}")
        if name in REARRANGEMENTS:
            self._rearrange(func, args, kwargs, result)
        else:
            self._extras.update((id(extra), extra) for extra in extras)
            labels.store(first, self._compute(name, args, kwargs, first))
        # A tap has a gradient of its own, so torch runs it without gradients.
        for tensor in leaves(result) if self._stopped() and name != "tap" else ():
            if tensor in labels:
                labels[tensor] = labels.elementwise(ELEMENTWISE["detach"], [tensor], tensor.shape)
        return result

    def _refuse_effects(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        name = func.overloadpacket.__name__
        if kwargs.get("generator") is not None:
            raise Unsupported("it draws random numbers from a generator of its own")
        reads_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        if reads_values and (name not in INDEXING or any(i in self._labels for i in leaves(args[1:]))):
            raise Unsupported("Python reads a tensor's value, or a shape depends on one; use torch.where")
        if "batch_norm" in name and any(arg is True for arg in args):
            raise Unsupported("it mixes the samples of a batch")
        if func._schema.is_mutable:
            if "out" in kwargs or not isinstance(args[0], Tensor):
                raise Unsupported("it writes to its arguments")
            if any(aliases(args[0], tensor) for tensor in self._read_only):
                raise Unsupported("it changes a parameter, a buffer, the input or the old state in place")

    def _draw(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        labels = self._labels
        if name in COMPOSITES:
            with self:
                return COMPOSITES[name](*args, **kwargs)
        result = func(*args, **kwargs)
        # torch fills a tensor in the order of its memory.
        order = sorted(range(result.dim()), key=lambda axis: (axis > 0, -result.stride(axis)))
        draw = noise.describe(name, args, result.permute(order), labels.batch)
        node = row("noise", draw.width, attr=sum(earlier.width for earlier in self.draws))
        self.draws.append(draw)
        if name.endswith("_") and not draw.shared:
            self._start_tracing(result)
        samples = Samples(0 if draw.shared else labels.batch, [result.shape[axis] for axis in order])
        labels.store(
            result, labels.label([node], samples).permute([order.index(k) for k in range(len(order))])
        )
        return result

    def _twin(self, tensor: Tensor) -> Tensor:
        if tensor in self._labels:
            return self._labels[tensor]
        samples = self._labels.batch_first(tensor.shape)
        return self._labels.label([self._labels.node(tensor, samples)], samples)

    def _rearrange(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if func.overloadpacket.__name__ in INDEXING:
            twins = (self._twin(args[0]), *map_only(Tensor, self._constants.assume, args[1:]))
        else:
            twins = map_only(Tensor, self._twin, args)
        for tensor, twin in zip(leaves(result), leaves(func(*twins, **kwargs)), strict=True):
            self._labels[tensor] = twin

    def _in_place(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        labels, target, name = self._labels, args[0], func.overloadpacket.__name__.removesuffix("_")
        if not hasattr(torch.ops.aten, name) or self._stopped():
            raise Unsupported("it works in place, without gradients or with no other form")
        self._start_tracing(target)
        with self:
            value = getattr(torch.ops.aten, name)(*args, **kwargs)
        if name in REARRANGEMENTS:
            labels[target] = labels[value]
        else:
            labels.store(target, labels[value])
        return func(*args, **kwargs)

    def _start_tracing(self, target: Tensor) -> None:
        """Prepare a write to a constant, as in `out = torch.zeros(batch, width); out[:, :half] = ...`."""
        labels = self._labels
        if target not in labels:
            base, *views = self._constants.sharing_memory(target)
            labels.store(base, self._twin(base))
            for view in views:
                labels[view] = labels[base].as_strided(view.shape, view.stride(), view.storage_offset())

    def _compute(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> Tensor:
        labels = self._labels
        if name in COMPOSITES:
            with self:
                value = COMPOSITES[name](*args, **kwargs)
            if value is not None:
                return labels[leaves(value)[0]]
        if name in ELEMENTWISE and not kwargs.get("rounding_mode"):
            build: Callable[..., Any] = ELEMENTWISE[name]
            if result.dtype == torch.bool and name == "add":
                build = ELEMENTWISE["logical_or"]
            return labels.elementwise(build, args, result.shape)
        if name in _COPIES:
            source = args[name == "copy"]
            cast = ELEMENTWISE["ne"] if result.dtype == torch.bool else lambda value, _: value
            return labels.elementwise(
                lambda _, value, zero: cast(value, zero), [args[0], source, 0], result.shape
            )
        if name in _FILLS or name in ("full_like", "fill"):
            fill = _FILLS[name] if name in _FILLS else args[1]
            return labels.elementwise(lambda _, value: value, [args[0], fill], result.shape)
        if name in ("sum", "amax"):
            dims = axes(args[0], args[1] if len(args) > 1 else None)
            return labels.reduce(name.removeprefix("a"), args[0], dims)
        if name in ("mm", "bmm"):
            return self._multiply(*args)
        raise Unsupported("no kernel operation corresponds to it")

    def _multiply(self, a: Tensor, b: Tensor) -> Tensor:
        labels = self._labels
        if (a in labels) != (b in labels):
            with self:
                rows, matrix = (a, b) if a in labels else (b.mT, a.mT)
            count = rows.numel() // rows.shape[-1] // labels.batch
            if count <= 1 or (count <= _MOST_ROWS and min(matrix.shape[-2:]) >= _NARROWEST):
                product = labels.multiply(rows, matrix)
                return product if a in labels else product.mT
        with self:
            return labels[(a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)]
