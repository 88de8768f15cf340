"""Options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

_Function = TypeVar("_Function", bound=Callable[..., Any])


def policy_options(function: _Function) -> _Function:
    """Add `--policy` as `policy_file` and `--set` as `overrides`, the two arguments of `load_policy`."""
    policy = click.option("--policy", "policy_file", metavar="FILE", help="A policy file. Default: $STALLWATCH_POLICY.")
    overrides = click.option(
        "--set",
        "overrides",
        metavar="KEY=VALUE",
        multiple=True,
        help="Change one setting, such as stall.startup=10m. Repeatable.",
    )
    return policy(overrides(function))
