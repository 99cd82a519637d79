"""Importing this registers the backend "towline" for `torch.distributed.init_process_group`."""

import torch.distributed as dist

from .process_group import ProcessGroup
from .ranks import RankError

__all__ = ["ProcessGroup", "RankError"]

dist.Backend.register_backend("towline", ProcessGroup, extended_api=True, devices=["cpu"])
