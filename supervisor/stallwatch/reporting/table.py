"""Runs as a table for the terminal."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from stallwatch.model.run import Run
from stallwatch.reporting.accounting import last_seen
from stallwatch.reporting.summary import progress
from stallwatch.reporting.text import one_line
from stallwatch.system.durations import format_duration

_STYLES = {
    "green": ("advancing", "succeeded"),
    "yellow": ("undecided", "paused", "suspended", "interrupted", "refused", "unsupervised"),
    "red": ("frozen", "stopping", "failed", "gave-up"),
}


def status_table(runs: Mapping[Path, Run]) -> RenderableType:
    """Tabulate the runs. Cells are `Text`, so that nothing in a command or a path is read as markup."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in ("#", "STATE", "STEP", "QUIET", "RESTARTS", "TIME", "LAST INCIDENT"):
        table.add_column(heading, overflow="fold")
    # Commands and paths are too long for a column, and a wrapped path cannot be copied.
    legend = []
    for number, (state_dir, run) in enumerate(runs.items(), 1):
        state: str = "unsupervised" if run.outcome == "running" else "refused" if run.was_refused else run.outcome
        quiet, chain = "-", ""
        if run.outcome == "running" and run.supervisor_pid is not None:
            state, quiet = one_line(run.live.state), format_duration(run.live.quiet_seconds)
            chain = run.live.chain
            if run.live.deadline_seconds is not None and state != "working":
                quiet += f" of {format_duration(run.live.deadline_seconds)}"
        cells = (
            progress(run.live),
            quiet,
            str(max(run.attempt_count - 1, 0)),
            format_duration(last_seen(run) - run.started),
            run.incidents[-1].cause if run.incidents else "-",
        )
        style = next((style for style, states in _STYLES.items() if state in states), "")
        if run.sickness:
            state, style = f"{state}, sick", "red"
            chain = chain or run.sickness.summary
        table.add_row(str(number), Text(state, style), *(Text(one_line(cell)) for cell in cells))
        legend += [
            Text(f"{number}  {one_line(shlex.join(run.command), 200)}"),
            Text(f"   {one_line(str(state_dir))}", "dim", overflow="ignore", no_wrap=True),
            *([Text(f"   {one_line(chain)}", style)] if chain else []),
        ]
    return Group(table, Text(), *legend)
