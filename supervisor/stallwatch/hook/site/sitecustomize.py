"""Starts stallwatch's hook, then hands over to the `sitecustomize` that this one hides.

Any Python may find this file, so it keeps to syntax that all of them parse.
"""

import os
import sys


def _start():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    if sys.version_info[:2] >= (3, 8) and os.environ.get("STALLWATCH_JOB"):
        try:
            __import__("stallwatch_hook").install()
        except Exception:  # the job runs on without the hook
            sys.modules.pop("stallwatch_hook", None)
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)  # the import system expects to find it


_start()
