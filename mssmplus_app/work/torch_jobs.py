"""What the jobs that compute with torch share: their threads, and how they leave results in the work folder."""

from pathlib import Path
from typing import Any

import torch

from mssmplus_app.threads import given_threads


def use_given_threads() -> None:
    torch.set_num_threads(given_threads())


def save_result(result: object, path: Path) -> None:
    with path.open("wb") as file:  # given a path, torch would hide a full disk behind an error of its own
        torch.save(result, file, pickle_protocol=5)


def load_result(path: Path) -> Any:
    return torch.load(path, weights_only=False, mmap=True)
