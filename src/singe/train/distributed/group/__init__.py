"""Process groups: the ranks that a launcher started, and their collective operations."""

from singe.train.distributed.group.base import Group, GroupError, GroupTimeout
from singe.train.distributed.group.launchers import current

__all__ = ["Group", "GroupError", "GroupTimeout", "current"]
