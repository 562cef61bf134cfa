"""Where torch computes."""

import torch

from mssmplus_app.messages import Exit, InputError


def choose_device(asked: str) -> torch.device:
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if asked == "auto" else asked)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"--device {asked}: torch {torch.__version__} finds {torch.cuda.device_count()} GPUs. Use --device cpu, "
            "or a CUDA build of torch (with --gpus all for Docker, --nv for Apptainer).",
            Exit.USAGE,
        )
    return device
