"""What a restarted job is given, and what the user is told of it. Real processes, under `stallwatch run`."""

import pytest

from tests.resuming.test_protection import RESUME_ARGS, bench, notes, run

__all__ = ["bench"]
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("optimizer", [False, True])
def test_a_resume_from_weights_alone_is_named_at_the_restart_and_at_the_end(bench, optimizer):
    assert run(bench, f'end_if_restarted(), save("run/model_5.pt", {optimizer}), die()', *RESUME_ARGS) == 0
    assert bench.read("err").count("o optimizer state was found in") == (0 if optimizer else 2)


@pytest.mark.parametrize(("numbers", "given"), [((0, 50, 100), "run/4711/model_100.pt"), ((0, 1, 2), "run/4711")])
def test_a_directory_named_by_a_job_id_is_not_taken_for_one_save(bench, numbers, given):
    run(bench, f'end_if_restarted(), [save(f"run/4711/model_{{n}}.pt") for n in {numbers}], die()')
    assert notes(bench) == [given]


def test_an_error_that_only_a_resumed_start_raises_is_laid_to_the_resume(bench):
    assert run(bench, 'assert not ATTEMPT; save("run/last.pt"), die()', *RESUME_ARGS) == 1
    assert bench.read("err").count("This start was a resume") == 1


def test_resume_arguments_that_were_never_passed_are_not_blamed(bench):
    source = """
        os.makedirs("run", exist_ok=True)
        for step in range(1, 200):
            print(f"step {step}/200 loss 0.5", flush=True), time.sleep(0.05)
            if step == 40:
                Path("run/model_40.zip").write_bytes(b"PK"), print("Saved checkpoint to run/model_40.zip")
            step == 45 and not ATTEMPT and die()
    """
    assert run(bench, source, *RESUME_ARGS) == 124
    assert "It was started without --resume-args" in bench.read("err")
