"""A supervisor for unattended training jobs. A job needs none of this; both calls do nothing when it is unsupervised."""

from stallwatch._api import heartbeat, pause

__all__ = ["heartbeat", "pause"]
