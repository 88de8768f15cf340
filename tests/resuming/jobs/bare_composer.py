"""Imports Composer without its vision and cloud libraries, which need an older torch and have no part in a save."""

import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

VISION = ("", ".datasets", ".models", ".models.resnet", ".ops", ".transforms", ".transforms.functional", ".utils")
ABSENT = ["mcli", *(f"torchvision{part}" for part in VISION)]

sys.modules.update({name: MagicMock(__spec__=ModuleSpec(name, None)) for name in ABSENT})
import composer  # noqa: E402, F401
