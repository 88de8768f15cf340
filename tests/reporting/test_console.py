import json
import os
import pty
import subprocess
import sys
import tty
from pathlib import Path

import pytest

from stallwatch.model.run import Moved
from stallwatch.reporting.console import Console
from tests.reporting.samples import HOSTILE, assert_harmless, attempt, hostile, rescued, stall

STATE = Path("/srv/my state")
FLOOD = """
from stallwatch.reporting.console import Console
console = Console()
for number in range(2000):
    console.say(f"{number} " + "x" * 1000)
console.close(0.05)
print(console.dropped, flush=True)
open(0).readline()
console.close(60)
"""


@pytest.fixture
def said(capfd):
    def said(action, log_format="text"):
        console = Console(log_format)
        action(console)
        console.close(60)
        return capfd.readouterr().err

    return said


def python(script, **options):
    return subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)


def test_an_incident_says_what_where_why_and_what_is_done(said):
    incident = stall(cleaned=[], moved=[], remedy=None)
    assert said(lambda console: console.incident(incident, STATE)).replace("stallwatch: ", "|").splitlines() == [
        "|Stall at step 400/1000 (rank-divergence): rank 0 is alone in a save, and the others wait for it",
        "|  where:    rank 0 on node1, /srv/train/train.py:88 in save: engine.save_checkpoint(path)",
        "|  evidence: no progress for 60s, and every rank is frozen",
        "|  advice:   Call the save on every rank.",
        "|  action:   restart from /srv/out/checkpoint-300. It is the first failure at this step",
        "|  details:  stallwatch report '/srv/my state'",
    ]


@pytest.mark.parametrize(
    ("outcome", "exit_status", "silent"),
    [("succeeded", 0, True), ("failed", 3, True), ("interrupted", 143, False), ("gave-up", 124, False)],
)
def test_a_run_that_needed_no_help_ends_in_silence(said, outcome, exit_status, silent):
    only = [attempt(0, 0, 0, 9, 20, exit_status)]
    run = rescued(
        outcome=outcome, exit_status=exit_status, attempt_count=1, incident_count=0, attempts=only, incidents=[]
    )
    assert (said(lambda console: console.ending(run, STATE)) == "") is silent


def test_the_ending_gives_the_cost_and_the_cure(said):
    text = said(lambda console: console.ending(rescued(), STATE))
    assert "goodput 84%; lost 3m (1m noticing, 20s restarting, about 1m40s replaying)" in text
    assert "private-cache: it worked" in text


def test_a_progress_bar_is_not_written_over(said):
    def speak(console):
        console.mid_line = True
        console.say("one")
        console.say("two")

    assert said(speak) == "\nstallwatch: one\nstallwatch: two\n"


def speak_of_hostile_run(console):
    run = hostile()
    console.say(HOSTILE + "\udcff", pid=7, deadline=float("inf"), event="forged")
    console.incident(run.incidents[0], STATE)
    console.ending(run, STATE)


def test_the_jobs_text_cannot_drive_the_terminal_or_start_a_line(said):
    text = said(speak_of_hostile_run)
    assert_harmless(text)
    assert "[bold red]x[/nope]" in text
    assert all(line.startswith("stallwatch: ") for line in text.splitlines())


def test_json_logs_are_one_object_a_line(said):
    text = said(speak_of_hostile_run, "json")
    assert_harmless(text)
    message, incident, ending = map(json.loads, text.splitlines())
    assert [record["event"] for record in (message, incident, ending)] == ["message", "incident", "ending"]
    assert (message["pid"], message["deadline"]) == (7, "inf")
    assert (incident["incident"]["step"], ending["run"]["attempts"]) == (400, 2)


@pytest.mark.parametrize("blocking", [True, False])
def test_a_full_pipe_costs_old_messages_and_no_waiting(blocking):
    reader, writer = os.pipe()
    os.set_blocking(writer, blocking)
    with python(FLOOD, stderr=writer) as child, open(reader) as errors:
        os.close(writer)
        dropped = int(child.stdout.readline())
        child.stdin.write(b"\n")
        child.stdin.flush()
        lines = errors.read().splitlines()
    kept = [line for line in lines if line.endswith("x" * 1000)]
    assert dropped > 1000 and len(kept) == 2000 - dropped
    assert sum(int(line.split()[2].replace(",", "")) for line in lines if line not in kept) == dropped
    assert kept[-1].startswith("stallwatch: 1999 ")


def test_a_pipe_with_no_reader_does_no_harm():
    reader, writer = os.pipe()
    os.close(reader)
    with python(FLOOD, stderr=writer) as child:
        os.close(writer)
        output, _ = child.communicate(b"\n")
    assert child.returncode == 0 and int(output) > 0


def test_nothing_is_written_to_a_file_that_took_a_closed_stderrs_place(tmp_path):
    script = f"other = open({str(tmp_path / 'other')!r}, 'w'); assert other.fileno() == 2\n{FLOOD}"
    closed = subprocess.run(["sh", "-c", 'exec "$@" 2>&-', "sh", sys.executable, "-c", script], input=b"\n")
    assert closed.returncode == 0 and (tmp_path / "other").read_text() == ""


def test_lines_start_at_the_margin_of_a_raw_terminal():
    screen, terminal = pty.openpty()
    tty.setraw(terminal)
    script = "from stallwatch.reporting.console import Console; c = Console(); c.say('a'); c.close(60)"
    with python(script, stderr=terminal):
        assert os.read(screen, 100) == b"stallwatch: a\r\n"
    os.close(screen)
    os.close(terminal)


def test_what_the_loop_imports_loads_no_heavy_library():
    script = """
import sys
from stallwatch.model.policy import Metrics
from stallwatch.reporting import console, metrics, notifications
notifications.check_urls(["https://127.0.0.1/hook"])
metrics.serve_metrics(Metrics(), None, None)
print(sorted({"rich", "jinja2", "prometheus_client", "apprise", "urllib.request", "ssl"} & set(sys.modules)))
"""
    with python(script) as child:
        assert child.stdout.read() == b"[]\n"


def test_a_job_that_ignored_its_checkpoint_is_not_said_to_have_stalled(said):
    text = said(lambda console: console.incident(stall(cause="resume-ignored"), STATE))
    assert text.startswith("stallwatch: Failed resume at step 400/1000")


@pytest.mark.parametrize(("action", "words"), [("restart", "4 steps lost"), ("stop", "4 steps not saved")])
def test_steps_are_lost_only_to_a_restart(said, action, words):
    incident = stall(action=action, rescue_note="no rank answers", steps_lost=4)
    assert words in said(lambda console: console.incident(incident, STATE))


def test_a_file_that_was_put_back_is_not_said_to_have_been_moved(said):
    moved = [Moved("/out/last.pt", "/out/aside/last.pt"), Moved("/out/last.pt2", "/out/aside/last.pt2")]
    text = said(lambda console: console.incident(stall(moved=moved, resumed_from="/out/last.pt"), STATE))
    assert "what the job had written over /out/last.pt, to /out/aside/last.pt, /out/last.pt2 to" in text


@pytest.mark.parametrize(
    ("facts", "words"),
    [
        ({"cause": "resume-ignored"}, "First mend how"),
        ({"after_training": True}, "may repeat"),
        ({"cause": "user-error", "phase": "startup"}, "mend the error"),
        ({}, "details:"),
    ],
)
def test_what_stands_in_the_way_of_going_on_comes_before_the_command(said, facts, words):
    run = rescued(outcome="gave-up", incidents=[stall(action="stop", attempt=1, **facts)])
    *_, before, last = said(lambda console: console.ending(run, STATE, "stallwatch run")).splitlines()
    assert words in before and last == "stallwatch: To go on: stallwatch run"


def test_evidence_that_only_repeats_the_headline_is_left_out(said):
    incident = stall(summary="The job is training at step 2.", evidence="the job is training at step 2")
    assert "evidence:" not in said(lambda console: console.incident(incident, STATE))
