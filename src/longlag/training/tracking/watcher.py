"""Lag profiles of a user's own model, taken from its training calls."""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from longlag.errors import LonglagError
from longlag.flow.autograd import plain_saving
from longlag.flow.isolation import isolated
from longlag.flow.lags import Scored, unit_loss
from longlag.flow.network.forward import OWN, run_model, unwrapped
from longlag.flow.profile import LagProfile, merged, profile_of
from longlag.runs.format import FLOW_COLUMNS

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Profiles:
    """The lag profiles of a model's recurrent layers, by training step."""

    def __init__(self, every: int = 100) -> None:
        if not isinstance(every, int) or every < 1:
            raise LonglagError(f"every must be a whole number of at least 1, got {every!r}.")
        self.every = every
        self.profiles: dict[int, LagProfile] = {}
        self._handles: list[Any] = []

    def frame(self) -> "pd.DataFrame":
        """All profiles so far, with the columns of a run's gradient_flow.parquet."""
        import pandas as pd

        frames = [pd.DataFrame({"step": step, **p.columns()}) for step, p in self.profiles.items()]
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=list(FLOW_COLUMNS))

    def plot(self, path: str | Path | None = None) -> "Figure":
        """The latest profile beside a heat map of all of them. It is saved to `path` if that is given."""
        from longlag.report.draw.watch import watch_figure

        if not self.profiles:
            raise LonglagError("There is no profile to draw yet. Call the model in training mode first.")
        step, latest = next(reversed(self.profiles.items()))
        figure = watch_figure(step, latest.bands, self._by_step())
        if path is not None:
            figure.savefig(path, dpi=200)
        return figure

    def remove(self) -> None:
        """Take the hooks off the model. The profiles stay."""
        while self._handles:
            self._handles.pop().remove()

    def _attach(self, model: nn.Module, called: Callable[[str], int | None]) -> None:
        """`called(path)` gives the step under which to record a call of that layer, or None."""
        layers: dict[str, nn.Module] = {}
        for path, module in model.named_modules():
            inside = any(not outer or path.startswith(f"{outer}.") for outer in layers)
            if isinstance(module, (*OWN, nn.RNNBase)) and not inside:
                layers[path] = module
        if not layers:
            raise LonglagError(
                f"{type(model).__name__} holds no nn.LSTM, nn.GRU, nn.RNN or longlag.Recurrent."
            )
        for path, layer in layers.items():
            # In front of other hooks, which the layer's copy runs again.
            hook = Hook(partial(self._on_layer, path, called))
            self._handles.append(layer.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))

    def _on_layer(
        self, path: str, called: Callable[[str], int | None], layer: nn.Module, args: Any, kwargs: Any
    ) -> None:
        if (step := called(path)) is None:
            return
        try:
            with isolated((args, kwargs)), plain_saving():
                run = run_model(layer, args, keywords=kwargs, prefix=path, kernels=True)
                profile = profile_of(Scored(run), {"unit": unit_loss})
        except Exception as error:  # a measurement must not end the user's training
            warnings.warn(f"No lag profile of {path or 'the model'}: {error}", stacklevel=1)
            return
        if len(profile.whole["unit"]) > 1:
            self.profiles[step] = merged(self.profiles[step], profile) if step in self.profiles else profile
        else:
            warnings.warn(f"No lag profile of a single step of {path or 'the model'}.", stacklevel=1)

    def _by_step(self) -> dict[int, np.ndarray]:
        return {step: profile.whole["unit"] for step, profile in self.profiles.items()}

    def _log(self, step: int, log: Callable[[dict[str, Any]], None]) -> None:
        """Give `log` what a longlag run sends to wandb at a probe."""
        import pyarrow as pa
        import wandb

        from longlag.report.draw.lag_map import heat_map
        from longlag.training.tracking.charts import profile_charts

        profile = self.profiles[step]
        try:
            with isolated(()):  # wandb draws names from Python's random stream
                charts = dict(profile_charts(pa.table(profile.columns())))
                charts["gradient_flow/heat_map"] = wandb.Image(heat_map(self._by_step()))
                log(profile.scalars() | charts)
        except Exception as error:
            warnings.warn(f"The lag profile was not sent to wandb: {error}", stacklevel=1)


class Watcher(Profiles):
    """What `watch` returns.

    A training call is a call of the model in training mode, with gradients on. Where a script calls the
    model's parts and never the model, each layer's own calls are counted.
    """

    def __init__(self, model: nn.Module, every: int) -> None:
        super().__init__(every)
        model = unwrapped(model)
        self._calls: dict[str | None, int] = {}
        self._step: int | None = None
        self._unsent: int | None = None
        self._waiting_at: tuple[Any, ...] = ()
        self._attach(model, self._called)
        self._handles.append(model.register_forward_pre_hook(Hook(self._on_model), prepend=True))
        self._handles.append(model.register_forward_hook(Hook(self._after_model), always_call=True))
        self._layers = dict(model.named_modules())
        for module in model.modules():
            if module is not model and isinstance(module, (*OWN, nn.RNNBase)):
                self._handles.append(module.register_forward_hook(Hook(self._after_layer)))

    def _count(self, key: str | None, module: nn.Module) -> int | None:
        """Count a training call, and give its number if it is to be probed."""
        if not (module.training and torch.is_grad_enabled()):
            return None
        step = self._calls[key] = self._calls.get(key, -1) + 1
        return None if step % self.every else step

    def _on_model(self, model: nn.Module, _: Any) -> None:
        self._step = self._count(None, model)

    def _called(self, path: str) -> int | None:
        step = self._step if None in self._calls else self._count(path, self._layers[path])
        self._unsent = self._unsent if step is None else step
        return step

    def _after_layer(self, *_: Any) -> None:
        if None not in self._calls:
            self._after_model()

    def _after_model(self, *_: Any) -> None:
        step, self._step, self._unsent = self._unsent, None, None
        run = getattr(sys.modules.get("wandb"), "run", None)
        if run is not None and step is not None and step in self.profiles:
            self._log(step, partial(self._send, run, step))

    def _send(self, run: Any, step: int, values: dict[str, Any]) -> None:
        """The values join the script's next `wandb.log`, so that its steps are counted as before."""
        if self._waiting_at[:2] == (run.id, run.step) and self._waiting_at[2] != step:
            run.log({}, commit=True)  # the script has logged nothing since the last profile
        run.log(values | {"gradient_flow/step": step}, commit=False)
        self._waiting_at = run.id, run.step, step


class Hook:
    """A hook that stays with its model: in a copy or a pickle of that, it does nothing."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self._function = function and torch.compiler.disable(function)

    def __call__(self, *args: Any) -> None:
        if self._function is not None:
            self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


def watch(model: nn.Module, every: int = 100) -> Watcher:
    """Take a lag profile of each recurrent layer in `model` at its training calls 0, `every`, and so on.

    Each layer is probed on a copy, with the arguments of that call, so training goes as it would without.
    The profiles also go to `wandb.run`, if there is one.
    """
    return Watcher(model, every)
