"""Names the cause when a kernel leaves CUDA unusable."""

import contextlib
from collections.abc import Iterator

import torch

from longlag.errors import LonglagError


@contextlib.contextmanager
def watching(device: torch.device, cell_name: str) -> Iterator[None]:
    """Around a kernel's first use.

    After a fault such as an illegal address, every CUDA call of the process fails. The eager loop would fail
    next, with a traceback that ends in the user's cell.
    """
    if device.type != "cuda":
        yield
        return
    # A fault of earlier work shows here, and is not laid to the kernel.
    torch.cuda.synchronize(device)
    yield
    try:
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise LonglagError(
            f"The GPU failed while longlag tried its kernel for {cell_name}: {cause}. CUDA cannot go on in"
            " this process. Start again with engine=eager, which runs no kernel of longlag's."
        ) from error
