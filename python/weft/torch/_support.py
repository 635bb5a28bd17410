"""Which releases of PyTorch work."""

import torch

from weft._errors import Error

OLDEST = "2.14"


def check_torch_version() -> None:
    def numbers(version: str) -> list[int]:
        return [int(part) for part in version.split(".")[:2]]

    if numbers(torch.__version__) < numbers(OLDEST):
        raise Error(
            f"weft.torch needs PyTorch {OLDEST} or later, but this is {torch.__version__}: run "
            "`pip install --upgrade torch`"
        )
    if not torch.distributed.is_available():
        raise Error("weft.torch needs a PyTorch that was built with torch.distributed")
