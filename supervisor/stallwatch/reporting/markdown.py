"""A run as Markdown for a bug report.

Whatever came from the job stands in code, the one place where a tracker makes no link, image or mention of it.
"""

import re
import shlex
import textwrap
from collections.abc import Iterable

from stallwatch.journal.records import Incident, Run
from stallwatch.reporting import gpus, summary
from stallwatch.reporting.stacks import describe_groups
from stallwatch.reporting.summary import Fact, lay_out
from stallwatch.reporting.text import one_line, printable

_MOST_INCIDENTS = 5
_LONGEST_BLOCK = 5000  # characters; with five incidents, a report stays within GitHub's 65,536


def render_markdown(run: Run) -> str:
    facts = [Fact("command", shlex.join(run.command)), *summary.run_facts(run)]
    parts = ["## stallwatch report", _fenced(_wrap(lay_out(summary.run_headline(run), facts)))]
    shown = run.incidents[-_MOST_INCIDENTS:]
    if note := summary.omission(run, len(shown)):
        parts.append(note)
    for incident in shown:
        parts += _describe(incident)
    if run.versions:
        versions = (one_line(f"{name} {version}") for name, version in run.versions.items())
        parts += ["### Versions", _fenced("\n".join(versions))]
    return "\n\n".join(parts)


def _describe(incident: Incident) -> list[str]:
    parts = [
        f"### Incident {incident.number}: {summary.title(incident)}",
        _fenced(_wrap(lay_out(summary.headline(incident), summary.incident_facts(incident)))),
    ]
    readings = (zip(gpus.COLUMNS, gpus.gpu_row(gpu), strict=True) for gpu in incident.gpus)
    sections = {
        "Stacks, innermost frame first": "\n\n".join(describe_groups(incident.groups, incident.culprits, fold=False)),
        "GPUs": "\n".join(", ".join(f"{name} {value}" for name, value in row if value) for row in readings),
        "The end of the log": incident.log_tail[-_LONGEST_BLOCK // 2 :],
    }
    for name, content in sections.items():
        if content.strip():
            parts += [f"<details><summary>{name}</summary>", _fenced(content), "</details>"]
    return parts


def _wrap(lines: Iterable[str]) -> str:
    wrapper = textwrap.TextWrapper(110, subsequent_indent=" " * 12, break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, lines))


def _fenced(text: str) -> str:
    text = printable(text).strip("\n")
    if len(text) > _LONGEST_BLOCK:
        text = text[:_LONGEST_BLOCK] + "\n... (cut here)"
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
