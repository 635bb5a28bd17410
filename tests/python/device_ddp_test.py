"""DistributedDataParallel on GPUs and NPUs."""

import functools

from ranks import on_torch_ranks
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from training import assert_trains_like_one_process

import weft.torch  # noqa: F401


def wrapped(model, hook=None, **options):
    model = DistributedDataParallel(model, **options)
    if hook:
        model.register_comm_hook(None, hook)
    return model


@on_torch_ranks(2, 3)
def test_ddp_trains_like_one_process(rank, open_gpu):
    gpu = open_gpu(rank)
    for options, tolerance in (
        ({"device_ids": [gpu.index]}, 1e-5),
        ({"bucket_cap_mb": 1e-4, "gradient_as_bucket_view": True}, 1e-5),
        ({"find_unused_parameters": True}, 1e-5),
        # These continue the call's future on another stream.
        ({"hook": default_hooks.allreduce_hook, "bucket_cap_mb": 1e-4}, 1e-5),
        ({"hook": default_hooks.fp16_compress_hook}, 1e-3),
    ):
        assert_trains_like_one_process(gpu, functools.partial(wrapped, **options), tolerance)
