"""A supervisor for unattended training jobs. These two calls are optional, and do nothing in an unsupervised job."""

from stallwatch._api import heartbeat, pause

__all__ = ["heartbeat", "pause"]
