"""The section `trainer`: the arguments of Lightning's Trainer."""

import inspect
from typing import Annotated, Any, Literal

from pydantic import Field

from longlag.config.base import Amount, Count, Limit, Number, OpenSection, Whole
from longlag.errors import LonglagError, unknown

REFUSED = {
    "callbacks": "Write callbacks.<name>._target_=... instead.",
    "logger": "Write loggers.<name>._target_=... instead.",
    "default_root_dir": "Set hydra.run.dir instead.",
    "enable_checkpointing": "A run always keeps its checkpoints, so that it can be resumed and tested.",
    "barebones": "A run always keeps its metrics and checkpoints.",
    "model_registry": "A run's checkpoints stay in its directory.",
    "fast_dev_run": "Its run would pass for a finished one. Set trainer.max_steps=1 instead.",
    "inference_mode": "The probe needs gradients, so evaluation runs under torch.no_grad().",
    **dict.fromkeys(
        ("check_val_every_n_epoch", "min_epochs", "limit_train_batches", "reload_dataloaders_every_n_epochs"),
        "Lightning sees one endless epoch. Count in steps: val_check_interval, min_steps, max_steps.",
    ),
    **dict.fromkeys(
        ("overfit_batches", "use_distributed_sampler"),
        "Batches are a function of the seed and the step, so that a run resumes exactly.",
    ),
}
"""Lightning's options that would break a promise of a run, with the reason or the way out."""


class Trainer(OpenSection):
    """The options that have a default in conf/. Any other of Lightning's passes through, in `options`."""

    max_steps: Annotated[int, Field(ge=-1), Number]
    max_epochs: Count | None
    max_time: Annotated[str, Field(pattern=r"^\d+:\d+:\d+:\d+$")] | None
    val_check_interval: Count | None
    log_every_n_steps: Count
    limit_val_batches: Limit
    limit_test_batches: Limit
    gradient_clip_val: Amount | None
    gradient_clip_algorithm: Literal["norm", "value"]
    accumulate_grad_batches: Count
    accelerator: Literal["cpu", "gpu", "cuda", "auto"]
    devices: Count | Literal["auto", -1] | list[int]
    num_nodes: Count
    strategy: Literal["auto", "ddp", "ddp_find_unused_parameters_true"]
    precision: Literal["32-true", "64-true", "bf16-mixed", "16-mixed", 32, 64]
    deterministic: bool | Literal["warn"] | None
    detect_anomaly: bool
    profiler: Literal["simple", "advanced", "pytorch"] | dict[str, Any] | None
    num_sanity_val_steps: Whole
    enable_progress_bar: bool
    enable_model_summary: bool

    @property
    def distributed(self) -> bool:
        """Whether the run may take several processes."""
        one = len(self.devices) == 1 if isinstance(self.devices, list) else self.devices == 1
        one = one or (self.devices == "auto" and self.accelerator == "cpu")
        return not one or self.num_nodes > 1 or self.strategy != "auto"

    def check_options(self) -> None:
        """Raise on a further option that is refused, or that Lightning does not have."""
        for name in self.options:
            import pytorch_lightning as pl  # only here: the import takes seconds

            known = inspect.signature(pl.Trainer).parameters.keys() - REFUSED.keys()
            if name in REFUSED:
                raise LonglagError(f"trainer.{name} cannot be set. {REFUSED[name]}")
            if name not in known:
                raise unknown("key of trainer:", name, known)
