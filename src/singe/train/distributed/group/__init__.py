"""The processes that a launcher started from one script, and what they can do together."""

from singe.train.distributed.group.base import Group, GroupError, GroupTimeout
from singe.train.distributed.group.launchers import current

__all__ = ["Group", "GroupError", "GroupTimeout", "current"]
