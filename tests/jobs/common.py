"""Pieces that the reproductions have in common."""

import os
from pathlib import Path

import torch


def first_time(out, name="fault"):
    """True on a rank's first call for this output folder, False on later runs."""
    marker = Path(out) / f".{name}-rank{os.environ.get('RANK', '0')}"
    marker.parent.mkdir(parents=True, exist_ok=True)
    if marker.exists():
        return False
    marker.touch()
    return True


def save_atomically(state, path):
    torch.save(state, f"{path}.tmp")
    os.replace(f"{path}.tmp", path)
