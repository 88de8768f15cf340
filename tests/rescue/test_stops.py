"""Each kind of stop under a real stallwatch, with a loop that gives its own save and needs no torch."""

import json
import signal

import pytest

from tests.support import wait_for

pytestmark = pytest.mark.slow

LOOP = """
    import json, stallwatch
    checkpoint = os.environ.get("STALLWATCH_CHECKPOINT")
    done = json.loads(Path(checkpoint, "state.json").read_text()) if checkpoint else 0
    note(f"began-{ATTEMPT}", done)

    def save():
        folder = Path(f"run/step-{done}")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "state.json").write_text(json.dumps(done))
        (folder / "done").touch()

    def on_rescue():
        note("rescuing")
        IN_RESCUE
        save()

    BEFORE
    stallwatch.on_rescue(on_rescue)
    while done < 30:
        if done == 17 and ATTEMPT < FAILURES:
            note("there")
            FAULT
        steps(done + 1, done + 1)
        done += 1
        if done % 10 == 0:
            save()
"""
SETTINGS = {
    "stall__after": 1,
    "stall__outside": 1,
    "stall__startup": 3,
    "restart__backoff": 0,
    "checkpoints__dir": "run",
    "checkpoints__glob": "step-*",
    "checkpoints__marker": "done",
}


def start(bench, fault="hang()", before="pass", in_rescue="pass", failures=1, **settings):
    parts = {"FAULT": fault, "BEFORE": before, "IN_RESCUE": in_rescue, "FAILURES": str(failures)}
    source = LOOP
    for name, text in parts.items():
        source = source.replace(name, text)
    return bench.start(bench.script(source), **SETTINGS | settings)


def losses(bench):
    return [(incident["rescued"], incident["steps_lost"]) for incident in bench.report()["incidents"]]


def saved(bench):
    return sorted(json.loads((path.parent / "state.json").read_text()) for path in bench.folder.glob("run/*/done"))


@pytest.mark.parametrize("fault", ["hang()", "raise ConnectionResetError"])
def test_a_hang_or_a_crash_loses_no_step(bench, fault):
    assert start(bench, fault).wait(120) == 0
    assert (bench.read("began-1"), losses(bench)) == ("17", [(True, 0)])
    assert "of training was saved" in bench.ask("report", bench.state).stdout
    assert bench.journal()["incidents"][0]["steps_saved"] == 7


def test_with_the_setting_off_the_steps_since_the_last_save_are_lost(bench):
    assert start(bench, checkpoints__rescue="false").wait(120) == 0
    assert (bench.read("began-1"), losses(bench), bench.read("rescuing")) == ("10", [(False, 7)], "")


@pytest.mark.parametrize("in_rescue", ["1 / 0", "return", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_the_periodic_checkpoint_serves_if_the_rescue_fails(bench, in_rescue):
    assert start(bench, in_rescue=in_rescue).wait(120) == 0
    assert (bench.read("began-1"), losses(bench)) == ("10", [(False, 7)])


def test_the_periodic_checkpoint_serves_if_the_rescue_does_not_load(bench):
    spoil = "save(); Path(f'run/step-{done}/state.json').write_text('[]'); return"
    assert start(bench, in_rescue=spoil, before="done += 0").wait(120) == 0
    assert bench.read(f"began-{bench.report()['attempts'] - 1}") == "10"
    assert (bench.folder / "run/step-10/done").exists()  # although the error's line names it


def test_nothing_is_saved_after_a_loss_that_is_not_finite(bench):
    assert start(bench, "print('step 18 loss nan'); hang()").wait(120) == 0
    assert (bench.read("began-1"), bench.read("rescuing")) == ("10", "")


def test_a_rescue_does_not_hide_a_hang_that_returns(bench):
    assert start(bench, failures=99).wait(120) == 124
    incidents = bench.report()["incidents"]
    assert len(incidents) <= 3 and incidents[-1]["deterministic"]


def test_sigterm_saves_and_then_ends_the_job_as_it_would_have(bench):
    process = start(bench, stall__after=600, stall__outside=600)
    bench.wait_for_text("there")
    process.terminate()
    assert (process.wait(120), saved(bench)) == (128 + signal.SIGTERM, [10, 17])


def test_a_handler_of_the_jobs_own_goes_first(bench):
    handler = "signal.signal(signal.SIGTERM, lambda *_: (save(), sys.exit(3)))"
    process = start(bench, before=handler, stall__after=600, stall__outside=600)
    bench.wait_for_text("there")
    process.terminate()
    assert (process.wait(120), saved(bench), bench.read("rescuing")) == (3, [10, 17], "")


def test_a_supervisor_that_is_killed_in_a_rescue_is_succeeded(bench):
    process = start(bench, in_rescue="until('go')")
    bench.wait_for_text("rescuing")
    process.kill()
    process.wait()
    bench.touch("go")
    wait_for(lambda: 17 in saved(bench))
    assert start(bench).wait(120) == 0
    assert bench.read("began-1") == "17"


@pytest.mark.parametrize(
    ("settings", "is_loaded"), [({}, True), ({"mode": "observe"}, False), ({"checkpoints__rescue": "false"}, False)]
)
def test_a_job_that_is_not_to_be_rescued_runs_none_of_the_bookkeeping(bench, settings, is_loaded):
    job = bench.script("""
        import stallwatch, sys
        stallwatch.on_rescue(print)
        note("loaded", "stallwatch_hook.rescue.keeper" in sys.modules)
    """)
    assert (bench.run(job, **settings), bench.read("loaded")) == (0, str(is_loaded))


@pytest.mark.torch
def test_a_release_that_lacks_a_private_call_is_declined_and_trains_on(bench):
    job = bench.script("""
        import torch
        from transformers import Trainer, TrainingArguments

        class Model(torch.nn.Linear):
            def forward(self, rows):
                return {"loss": super().forward(rows).square().mean()}

        del Trainer._save_rng_state
        arguments = TrainingArguments("run", max_steps=3, save_strategy="no", report_to="none", use_cpu=True)
        note("steps", Trainer(Model(2, 1), arguments, train_dataset=[{"rows": torch.ones(2)}]).train().global_step)
    """)
    assert (bench.run(job, stall__startup=600, stall__after=600), bench.read("steps")) == (0, "3")
    assert "cannot be rescued" in bench.read("err") and "has no _save_rng_state" in bench.read("err")
