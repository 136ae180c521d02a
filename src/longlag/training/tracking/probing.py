"""The probe of a model on a batch of its task, for a training run and for `longlag probe` alike."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from longlag.flow.diagnostics.summary import Diagnosis, diagnose
from longlag.flow.lags import last_scored
from longlag.flow.profile import LagProfile, lag_profile
from longlag.models.model import SequenceModel
from longlag.task import Batch, Task
from longlag.training.evaluate import step_losses


class Probed(NamedTuple):
    """`scalars` are the profile's, under the names that a run logs."""

    profile: LagProfile
    scalars: dict[str, float]
    diagnosis: Diagnosis


def probe(model: SequenceModel, task: Task, batch: Batch, diagnostics: Iterable[str]) -> Probed:
    """The lag profile from each sample's last scored step, and the named diagnostics."""
    last = last_scored(batch.mask)
    targets = batch.targets[torch.arange(len(last)), last].unsqueeze(1)
    with torch.no_grad():
        x = model.embed(batch.inputs, dropout=False)

    def loss(y: Tensor) -> Tensor:
        return step_losses(task, model.readout(y), targets)

    found = diagnose(
        diagnostics, model.stack, x, batch.mask, loss, model.readout, batch.relevant, task.value_channel
    )
    profile = lag_profile(model.stack, x, batch.mask, loss)
    scalars = profile.scalars()
    if batch.relevant is not None and (marked := batch.relevant.any(1)).any():
        lags = last - batch.relevant.int().argmax(1)
        scalars["gradient_flow/relevant_lag"] = int(lags[marked].median())
    return Probed(profile, scalars, found)
