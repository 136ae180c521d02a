"""The loss and the metrics of one pass over a split."""

import torch
from torch import Tensor

from longlag.errors import LonglagError
from longlag.task import Batch, Task


class Scores:
    """Has metric objects of its own, so that no two splits or passes can mix."""

    def __init__(self, task: Task, device: torch.device) -> None:
        self.task = task
        self.metrics = {name: metric.to(device) for name, metric in task.metrics().items()}
        for metric in self.metrics.values():
            metric.sync_on_compute = metric._to_sync = False  # every process sees the whole split
        # torchmetrics' MeanMetric would drop NaN, and so hide a divergence.
        self.total = torch.zeros((), dtype=torch.float64, device=device)
        self.count = 0

    def update(self, losses: Tensor, outputs: Tensor, batch: Batch) -> None:
        self.total += losses.sum(dtype=torch.float64)
        self.count += len(losses)
        self.task.update_metrics(self.metrics, outputs, batch)

    def compute(self) -> dict[str, float]:
        values = {"loss": float(self.total) / self.count}
        for name, metric in self.metrics.items():
            value = torch.as_tensor(metric.compute())
            if value.numel() != 1:
                raise LonglagError(f"Metric {name!r} must give one number, got shape {list(value.shape)}.")
            values[name] = float(value)
        return values
