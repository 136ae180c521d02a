"""The optimizer, and which parameters share their options."""

import inspect
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from longlag.cell import Cell
from longlag.config import Config, targets
from longlag.config.base import Target
from longlag.config.optimization import Group
from longlag.errors import LonglagError, unknown

STOCK: dict[str, Any] = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
    "rmsprop": torch.optim.RMSprop,
}
NORMS = (nn.LayerNorm, nn.RMSNorm)
"""The norms whose gains can have more than one axis."""


def build_optimizer(config: Config, model: nn.Module) -> torch.optim.Optimizer:
    section = config.optimizer
    exempt = without_decay(model) if section.name == "adamw" else set()
    groups = parameter_groups(model, section.groups, exempt)
    if isinstance(section, Target):
        optimizer = targets.instantiate("optimizer", section.options, groups)
    else:
        # A fused step would undo 16-bit loss scaling by itself, after the clip has seen scaled gradients.
        fusable = section.name != "rmsprop" and config.trainer.precision != "16-mixed"
        fused = fusable and all(parameter.is_floating_point() for parameter in model.parameters())
        options = section.model_dump(exclude={"name", "groups"}) | {"fused" if fused else "foreach": True}
        optimizer = STOCK[section.name](groups, **options)
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise LonglagError(
            f"{section.name} computes the loss several times in a step, which longlag does not support."
        )
    for name, group in section.groups.items():  # torch would keep any key or value, and check none
        for key, value in group.options.items():
            if key not in optimizer.defaults:
                raise unknown(f"key of optimizer.groups.{name}:", key, ["match", *optimizer.defaults])
            if key in ("lr", "weight_decay") and not (type(value) in (int, float) and value >= 0):
                raise LonglagError(f"optimizer.groups.{name}.{key} should be 0 or more; got {value!r}.")
    return optimizer


def parameter_groups(
    model: nn.Module, groups: dict[str, Group], exempt: set[nn.Parameter]
) -> list[dict[str, Any]]:
    """torch's parameter groups. A parameter joins the first that it fits, and the rest come first.

    Those in `exempt` get no weight decay, unless their group sets one.
    """
    left = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    matched = []
    for name, group in groups.items():
        patterns = [group.match] if isinstance(group.match, str) else group.match
        members = []
        for pattern in patterns:
            fitting = [key for key in left if fnmatchcase(key, pattern)]
            if not fitting:
                raise LonglagError(
                    f"optimizer.groups.{name}.match={pattern!r} fits no parameter that is still without a "
                    f"group. Those are: {', '.join(left) or 'none'}."
                )
            members += [left.pop(key) for key in fitting]
        matched.append((name, members, group.options))
    built = []
    for name, members, options in [("others", list(left.values()), {}), *matched]:
        spared = set() if "weight_decay" in options else exempt
        built += [
            {**options, "name": name, "params": [p for p in members if p not in spared]},
            {**options, "name": f"{name}_no_decay", "params": [p for p in members if p in spared]}
            | {"weight_decay": 0.0},
        ]
    built = [group for group in built if group["params"]]
    if len(built) == 1:
        del built[0]["name"]  # LearningRateMonitor would append it to the one rate's name
    return built


def without_decay(model: nn.Module) -> set[nn.Parameter]:
    """Vectors, biases, the weights of norms, and the parameters that are marked."""
    exempt = set()
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            marked = getattr(parameter, "_no_weight_decay", False)  # the convention of Mamba's code
            if marked or parameter.dim() < 2 or "bias" in name.split("_") or isinstance(module, NORMS):
                exempt.add(parameter)
        if isinstance(module, Cell):
            own = dict(module.named_parameters(remove_duplicate=False))
            for name in module.no_decay:
                if name not in own:
                    raise unknown(f"parameter in {type(module).__name__}.no_decay:", name, own)
                exempt.add(own[name])
    return exempt
