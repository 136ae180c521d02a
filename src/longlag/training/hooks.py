"""Lightning calls a dozen hooks on each callback for each step, which adds up beside a 1 ms step."""

from typing import Any


class FewHooks:
    """Leaves the hooks of a step undefined, until a subclass defines one. Lightning then skips them."""

    on_train_batch_start: Any = None
    on_before_zero_grad: Any = None
    on_before_backward: Any = None
    on_after_backward: Any = None
    on_before_optimizer_step: Any = None
    on_train_batch_end: Any = None
