"""Where torch computes.

Only a job may start CUDA: a process that has started it cannot fork workers, and a cluster's login node has no card.
Planning therefore uses ``expects_gpu`` and ``require_device``, which only count the cards.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from mssmplus_app.messages import Exit, InputError, count
from mssmplus_app.work.workspace import Workspace

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
TOLERANCE = 0.01  # a card may multiply in TF32, which keeps three digits


def expects_gpu(asked: str) -> bool:
    """Whether jobs will probably run on a card."""
    return torch.cuda.device_count() > 0 if asked == "auto" else asked != "cpu"


def require_device(workspace: Workspace) -> None:
    """Stop early if the card that was named is missing. A cluster's jobs look for it on their own machine."""
    if workspace.is_local and workspace.device != "auto":
        choose_device(workspace.device)


def choose_device(asked: str) -> torch.device:
    """``auto`` takes the first card if it computes as the processor does."""
    if asked == "auto":
        return _first_sound_card() if expects_gpu(asked) else CPU
    device = torch.device(asked)
    if device.type != "cuda":
        return device
    if (index := device.index or 0) >= (cards := torch.cuda.device_count()):
        raise InputError(
            f"--device {asked}: torch {torch.__version__} finds {count(cards, 'GPU')}. Use --device cpu, or install a "
            "CUDA build of torch. A container also needs --gpus all (Docker) or --nv (Apptainer).",
            Exit.USAGE,
        )
    return torch.device("cuda", index)


@contextmanager
def on_device(asked: str) -> Iterator[torch.device]:
    """The chosen device, for work that may outgrow its memory."""
    device = choose_device(asked)
    try:
        yield device
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"The GPU {device} ran out of memory, which --mem-gb does not cover. Stop other programs that use it, "
            "choose another with --device cuda:N, set a smaller batch_size in a --config file, or use --device cpu.",
            Exit.SOME_FAILED,
        ) from error


def describe_device(device: torch.device, bfloat16: bool = False) -> dict[str, str]:
    """For the record of a result, whose last digits depend on the device and the precision."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    return {"device": str(device), "name": name, "precision": "bfloat16 and float32" if bfloat16 else "float32"}


@cache
def _first_sound_card() -> torch.device:
    card = torch.device("cuda", 0)
    if fault := trial_fault(card):
        log.warning("The GPU failed a trial step, so the processor is used instead: %s", fault)
    return CPU if fault else card


def trial_fault(device: torch.device) -> str | None:
    """What goes wrong in a small step of training on a device, such as a card that this build of torch predates."""
    try:
        theirs = _trial_step(device)
    except (RuntimeError, AssertionError) as error:  # torch asserts that it was built with CUDA
        return str(error).strip().partition("\n")[0]
    agrees = torch.allclose(theirs, _trial_step(CPU), rtol=TOLERANCE, atol=TOLERANCE)
    return None if agrees else "its results differ from the processor's."


def _trial_step(device: torch.device) -> Tensor:
    """The gradient through a linear layer, a normalisation and attention. It leaves torch's seed alone."""
    tokens, weights = torch.randn(2, 2, 2, 16, 16, generator=torch.Generator().manual_seed(0)).to(device)
    weights = weights.detach().requires_grad_()
    hidden = torch.nn.functional.layer_norm(tokens @ weights, (16,))
    loss = (torch.nn.functional.scaled_dot_product_attention(hidden, hidden, hidden) * tokens).sum()
    return torch.autograd.grad(loss, weights)[0].cpu()
