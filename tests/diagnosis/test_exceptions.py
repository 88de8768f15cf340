"""An exception is the user's error only on evidence, and all of its message and its chain are read."""

import subprocess

import pytest

from stallwatch.diagnosis.logs import explain_log
from tests.diagnosis.snapshots import advice
from tests.support import with_private_shm

LIBRARY = "/venv/lib/python3.11/site-packages/engine/core.py"


def traceback(error, file=LIBRARY, source="raise error"):
    callers = 'Traceback (most recent call last):\n  File "/app/train.py", line 9, in main\n    run()\n'
    return f'{callers}  File "{file}", line 4, in run\n    {source}\n{error}\n'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (traceback("RuntimeError: the frobnicator gave 77"), "unknown"),
        (traceback("RuntimeError: the frobnicator gave 77", "/app/model.py", "y = kernel(x)"), "unknown"),
        (traceback("RuntimeError: the frobnicator gave 77", "/app/model.py", "raise RuntimeError(why)"), "user-error"),
        (traceback("RuntimeError: the scorer is unhealthy", "/app/model.py", "raise RuntimeError(why)"), "unknown"),
        (traceback("RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED for a tensor"), "unknown"),
        (traceback("requests.exceptions.ChunkedEncodingError: 77"), "network"),
        (traceback("httpx.RemoteProtocolError: 77"), "network"),
        (traceback("botocore.exceptions.EndpointConnectionError: 77"), "network"),
        (traceback("ValueError: 77"), "user-error"),
        (traceback("ValueError: timeout must be positive"), "user-error"),
        (traceback("ValueError: the lease timed out"), "unknown"),
        (traceback("RuntimeError: step failed:\n\nreason: No route to host"), "network"),
        (traceback("ValueError: size must be even\nOr was there no route to the hub, or no GPU memory?"), "user-error"),
        (traceback("RuntimeError: boom") + "10:00:01 INFO falling back: no route to host\n", "unknown"),
        (traceback("RuntimeError: worker 3 failed") + "NVRM: Xid (PCI:0000:3b:00): 79, pid=1\n", "gpu-fault"),
        (
            traceback("MemoryError")
            + "\nThe above exception was the direct cause of the following exception:\n\n"
            + traceback("ValueError: bad row"),
            "host-oom",
        ),
        ("Loading the model\nDo you wish to run the custom code? [y/N] ", "waiting-for-input"),
        ("Overwrite? [y/N] \nstep 1 loss 2.0\n", None),
    ],
)
def test_the_cause_needs_evidence(text, cause):
    assert getattr(explain_log(text), "cause", None) == cause


@pytest.mark.parametrize(
    "noise",
    [
        "n1:1:1 [0] NCCL WARN NET/IB : Unable to open device mlx5_0",
        "Fused kernels are off: No module named 'apex'",
        f'Traceback (most recent call last):\n  File "{LIBRARY}", line 5, in probe\n    import triton\nImportError: no',
        "[I101 10:00:00.1 ProcessGroupNCCL.cpp:914] NCCL version: 2.21.5, TORCH_NCCL_DUMP_ON_TIMEOUT: 1",
        "The job will save when preempted",
        "completion: the GPU ran out of memory, so we bought another",
    ],
)
def test_what_a_healthy_start_prints_neither_is_a_failure_nor_hides_one(noise):
    assert explain_log(f"{noise}\n") is None
    assert (
        explain_log(f"{noise}\n[Rank 1] Watchdog caught collective operation timeout\n").cause == "collective-timeout"
    )


@pytest.mark.parametrize(("times", "cause"), [(1, None), (3, "rendezvous")])
def test_a_log_that_ends_in_a_repeated_wait_shows_what_is_awaited(times, cause):
    assert getattr(explain_log("INFO Waiting for 3 more nodes to join\n" * times), "cause", None) == cause


def test_an_unknown_error_is_quoted_with_its_line_and_called_unknown():
    found = explain_log(traceback("RuntimeError: the frobnicator gave 77"))
    assert "train.py:9: RuntimeError: the frobnicator gave 77" in found.summary
    assert "does not know" in advice(found) and "does not say why" not in advice(found)


@pytest.mark.parametrize(
    ("error", "words", "blamed"),
    [
        ("IsADirectoryError: [Errno 21] Is a directory: 'out/step-5'", "'--resume {checkpoint}/lit_model.pth'", False),
        ("NotADirectoryError: [Errno 20] Not a directory: 'out/step-5.pt/model.pt'", "wants a directory", False),
        ("KeyError: 'optimizer'", "while it loaded a checkpoint", True),
    ],
)
def test_a_checkpoint_is_not_blamed_for_being_a_directory_or_a_file(error, words, blamed):
    found = explain_log(traceback(error, "/app/train.py", "state = torch.load(args.resume)"))
    assert (found.cause, found.loading_checkpoint) == ("user-error", blamed)
    assert words in advice(found)


@pytest.mark.slow
def test_the_hook_gives_the_classes_and_the_chain_of_an_exception_that_is_never_printed(bench):
    job = bench.script("""
        class Gone(ConnectionError): pass
        sys.excepthook = lambda *_: None
        try:
            raise Gone("77")
        except Gone as error:
            raise ValueError("no score") from error
    """)
    bench.run(job, restart__max=0)
    (incident,) = bench.report()["incidents"]
    assert incident["cause"] == "network" and "Gone: 77" in incident["summary"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("waits", "cause"),
    [
        ("subprocess.run(['sh', '-c', 'read answer'])", "waiting-for-input"),
        ("subprocess.run([sys.executable, '-c', 'input()'], stdin=os.pipe()[0])", "unknown"),
    ],
    ids=["a shell's prompt", "a child that the job feeds"],
)
def test_a_child_that_waits_for_a_person_is_waiting_for_input(bench, waits, cause):
    job = bench.script(f"child = lambda: {waits}\nsteps(1, 3)\nchild()")
    command = bench.command(job, stall__after="12s", restart__max=0)
    with bench.spawn(with_private_shm(command), stdin=subprocess.PIPE) as supervisor:
        supervisor.wait(300)
    (incident,) = (each for each in bench.report()["incidents"] if each["kind"] == "stall")
    assert incident["cause"] == cause
    assert "train.py" in incident["summary"]
