"""The callback that makes a resumed run go on bit for bit."""

import io
import pickle
import random
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import move_data_to_device

from longlag.errors import LonglagError
from longlag.training.module import SequenceModule


class ExactResume(pl.Callback):
    """Checkpoints what Lightning leaves out: random states, the carried state and unlogged scalars."""

    def __init__(self, module: SequenceModule) -> None:
        self.module = module
        self._restored: dict[str, Any] | None = None

    def on_save_checkpoint(self, trainer: pl.Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        if self.module.config.callbacks or self.module.config.scheduler.name != "none":
            _check_loadable(checkpoint["callbacks"] | {"The scheduler": checkpoint["lr_schedulers"]})
        own = {
            **_random_states(trainer.strategy.root_device),
            "carried": self.module.carried,
            "window": dict(self.module.window),
            "latest": self.module.latest,
            "callback_metrics": dict(trainer.callback_metrics),
            "should_stop": bool(trainer.should_stop),
        }
        ranks = [move_data_to_device(own, "cpu")] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(ranks, ranks[0])
        # Lightning's record of its loops depends on the hook that saves. From the middle of a validation it
        # would replay or skip one, so the record is made anew from the step.
        del checkpoint["loops"]
        checkpoint.update(epoch=0, ranks=ranks)

    def on_load_checkpoint(self, trainer: pl.Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        self._restored = checkpoint["ranks"][trainer.global_rank]
        if checkpoint["global_step"]:
            checkpoint["loops"] = {"fit_loop": _loops_between_steps(trainer, checkpoint["global_step"])}

    def on_fit_start(self, trainer: pl.Trainer, _: Any) -> None:
        own, device = self._restored, trainer.strategy.root_device
        if own is None:
            if trainer.global_rank:  # the same weights on every rank, but not the same dropout
                torch.manual_seed(self.module.config.seed + 2**32 * trainer.global_rank)
            return
        _set_random_states(own, device)
        self.module.carried = move_data_to_device(own["carried"], device)
        self.module.window.update(move_data_to_device(own["window"], device))
        self.module.latest = own.get("latest", {})
        trainer.callback_metrics.update(own.get("callback_metrics", {}))
        trainer.should_stop |= own.get("should_stop", False)

    def on_train_start(self, trainer: pl.Trainer, _: Any) -> None:
        if self._restored and trainer.global_step:  # again, since a user's callback may just have drawn
            _set_random_states(self._restored, trainer.strategy.root_device)


def _loops_between_steps(trainer: pl.Trainer, step: int) -> dict[str, Any]:
    """Lightning's counters in the middle of its first epoch, after `step` steps and their validation."""
    loop, batches = trainer.fit_loop.epoch_loop, step * trainer.accumulate_grad_batches
    trainer.fit_loop.epoch_progress.increment_ready()
    trainer.fit_loop.epoch_progress.increment_started()
    loop.batch_progress.increment_by(batches)
    loop.automatic_optimization.optim_progress.optimizer.step.total.increment_by(step)
    # Restarted at a validation's step, the loop goes round once without training, and counts that too.
    validated = batches % trainer.val_check_interval == 0
    loop.on_load_checkpoint({"_batches_that_stepped": step - validated})
    return trainer.fit_loop.state_dict()


def _random_states(device: torch.device) -> dict[str, Any]:
    kind, keys, *rest = np.random.get_state()
    return {
        "rng": torch.get_rng_state(),
        "cuda_rng": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "python_rng": random.getstate(),
        "numpy_rng": (kind, np.asarray(keys).tolist(), *rest),
    }


def _set_random_states(states: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(states["rng"])
    if device.type == "cuda" and states["cuda_rng"] is not None:
        torch.cuda.set_rng_state(states["cuda_rng"], device)
    if "python_rng" in states:  # the first release kept only torch's
        random.setstate(states["python_rng"])
        np.random.set_state(states["numpy_rng"])


def _check_loadable(states: dict[str, Any]) -> None:
    """Fail at the first checkpoint, and not hours later when the run is to be resumed from it."""
    for owner, state in states.items():
        if owner == "Monitor":
            continue  # known to load, and as large as the model
        file = io.BytesIO()
        try:
            torch.save(state, file)
            file.seek(0)
            torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise LonglagError(
                f"{owner} has a state_dict() that cannot be read back safely, so the run could not resume. "
                "Keep to tensors, Python's numbers, strings, lists and dicts; convert NumPy's values."
            ) from error
