"""Process groups: the ranks that a launcher started, and their collective operations."""

from singe.train.distributed.group.base import GroupError, GroupTimeout, ProcessGroup
from singe.train.distributed.group.launchers import alone, current

__all__ = ["GroupError", "GroupTimeout", "ProcessGroup", "alone", "current"]
