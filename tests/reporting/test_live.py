"""Reports of real runs: a real supervisor, a real hang, and servers on loopback."""

import json
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.reporting.hooks import Hook
from tests.reporting.samples import HOSTILE, assert_harmless
from tests.reporting.scraping import scrape
from tests.support import STALLWATCH, free_port, job_environment, stallwatch, wait_for, with_private_shm

pytestmark = pytest.mark.slow

SECRET = "hf_" + "aB3dE" * 7
JOB = f"""
import os, pathlib, threading, time

def save():
    threading.Event().wait()  # <b>never</b> set

for step in range(1, 11):
    print(f"step {{step}} loss 0.5")
    time.sleep(0.1)
    if step == 5 and os.environ["STALLWATCH_ATTEMPT"] == "0":
        print({HOSTILE!r}, os.environ["HF_TOKEN"], end="", flush=True)
        save()
while pathlib.Path("hold").exists():
    step += 1
    print(f"step {{step}} loss 0.5")
    time.sleep(0.1)
"""


def environment(folder):
    return job_environment(XDG_STATE_HOME=folder / "state", XDG_CACHE_HOME=folder / "cache", HF_TOKEN=SECRET)


def start(folder, *settings, job=("train.py",)):
    (folder / "train.py").write_text(JOB)
    options = [part for setting in settings for part in ("--set", setting)]
    command = [*STALLWATCH, "run", "--stall-after", "2s", *options, "--", sys.executable, *job]
    with open(folder / "out", "w") as out, open(folder / "err", "w") as err:
        return subprocess.Popen(
            with_private_shm(command),
            cwd=folder,
            env=environment(folder),
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
        )


def ask(folder, *arguments):
    result = stallwatch(*arguments, cwd=folder, env=environment(folder))
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def rescue(tmp_path_factory):
    """One rescue with every output switched on, and with one webhook that never answers."""
    folder, port = tmp_path_factory.mktemp("rescue"), free_port()
    (folder / "hold").touch()
    with Hook("hang") as hung, Hook() as webhook, Hook() as apprise:
        urls = json.dumps([hung.url, webhook.url, f"json://{apprise.address}/s3cr3t"])
        run = start(
            folder, f"notify={urls}", f"metrics.port={port}", "log_format=json", job=("train.py", "--token", SECRET)
        )
        try:
            wait_for(lambda: webhook.bodies, "the incident's notification")
            wait_for(lambda: scrape(port).get("stallwatch_step", 0) > 10, "the second attempt to get past the hang")
            metrics, status = scrape(port), json.loads(ask(folder, "status", "--json"))
        finally:
            (folder / "hold").unlink()
            try:
                exit_status = run.wait(120)
            finally:
                run.terminate()
    assert exit_status == 0
    return SimpleNamespace(
        folder=folder, metrics=metrics, status=status, webhook=webhook.bodies, apprise=apprise.bodies
    )


def test_the_webhook_and_apprise_hear_of_the_hang_and_the_ending_beside_a_hung_url(rescue):
    incident, ending = rescue.webhook
    assert (incident["incident"]["step"], incident["incident"]["action"]) == (5, "restart")
    assert ending["run"]["outcome"] == "succeeded"
    assert [body["type"] for body in rescue.apprise] == ["warning", "success"]
    assert SECRET not in json.dumps([rescue.webhook, rescue.apprise])


def test_metrics_and_status_show_the_live_run(rescue):
    assert rescue.metrics["stallwatch_restarts_total"] == 1
    assert rescue.metrics["stallwatch_lost_seconds", "noticing"] >= 2
    assert sum(value for key, value in rescue.metrics.items() if key[0] == "stallwatch_state") == 1
    assert sum(value for key, value in rescue.metrics.items() if key[0] == "stallwatch_incidents_total") == 1
    assert [(run["outcome"], run["attempts"]) for run in rescue.status["runs"]] == [("running", 2)]


def test_json_logs_hold_the_story_and_no_secret(rescue):
    log = (rescue.folder / "err").read_text()
    records = [json.loads(line) for line in log.splitlines() if line]
    assert [record["event"] for record in records if record["event"] != "message"] == ["incident", "ending"]
    assert any("notify[0]" in record["message"] for record in records)
    assert "s3cr3t" not in log and SECRET not in log


@pytest.mark.parametrize("options", [(), ("--json",), ("--markdown",), ("--html", "-")])
def test_each_report_names_the_line_and_holds_no_secret_or_escape(rescue, options):
    text = ask(rescue.folder, "report", *options)
    assert "threading.Event().wait()" in text
    assert SECRET not in text and "s3cr3t" not in text
    assert_harmless(text)
    if "--html" in options:
        assert "&lt;script&gt;" in text and "<script" not in text and "<b>never" not in text


def test_the_times_add_up_to_the_run(rescue):
    report = json.loads(ask(rescue.folder, "report", "--json"))
    assert all(report["seconds"][use] > 0 for use in ("training", "noticing", "restarting"))
    assert 0 < sum(report["seconds"].values()) <= report["ended"] - report["started"] + 0.01
    assert "python" in report["versions"]


def test_a_taken_metrics_port_costs_only_the_metrics(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert start(tmp_path, f"metrics.port={taken.getsockname()[1]}", job=("-c", "print('ran')")).wait(120) == 0
    assert (tmp_path / "out").read_text() == "ran\n" and "in use" in (tmp_path / "err").read_text()


def test_a_bad_notification_url_starts_nothing(tmp_path):
    assert start(tmp_path, "notify=[nonsense://s3cr3t]", job=("-c", "print('ran')")).wait(120) == 125
    assert (tmp_path / "out").read_text() == "" and "s3cr3t" not in (tmp_path / "err").read_text()
