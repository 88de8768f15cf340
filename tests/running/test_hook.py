"""The start-up hook gives stacks where ptrace is refused, and changes nothing for the job."""

import glob
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import stallwatch
from stallwatch.probes import hook_client
from stallwatch.probes.stacks import find_py_spy
from tests.support import torchrun, with_private_shm

SYSTEM_PYTHON = "/usr/bin/python3"
NOBODY = 65534
# Nobody but root can then read the process, by ptrace or through /proc.
UNREADABLE = "import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)\n"


def main_stack(bench):
    (rank,) = [each for each in bench.case()["snapshots"][0]["processes"] if each.get("role") == "rank"]
    return rank["stack_source"], [frame["function"] for frame in rank["threads"][0]["frames"]]


def unprivileged(bench, command):
    """The command as a user who is not root, with the folders that it needs opened to it in a private view."""
    if os.geteuid():
        return with_private_shm(command)
    shown = {sys.base_prefix, sys.prefix, str(Path(stallwatch.__file__).parents[1]), str(bench.folder)}
    closed = {parent for path in shown for parent in Path(path).parents if not parent.stat().st_mode & 0o001}
    hidden = sorted({path for path in shown if any(parent in closed for parent in Path(path).parents)})
    os.chown(bench.folder, NOBODY, NOBODY)
    lines = [f'exec {n}<"{path}"' for n, path in enumerate(hidden, 4)]
    lines += [f'mount -t tmpfs -o mode=755 tmpfs "{top}"' for top in closed if not closed & set(top.parents)]
    for n, path in enumerate(hidden, 4):
        lines += [f'mkdir -p "{path}"', f'mount --no-canonicalize --bind /proc/self/fd/{n} "{path}"']
    lines += [f'cd "{bench.folder}"', f'exec setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups "$@"']
    return with_private_shm(["sh", "-ec", "\n".join(lines), "sh", *command])


@pytest.mark.slow
def test_stacks_come_to_a_user_who_is_not_root_where_py_spy_can_read_nothing(bench):
    job = bench.script(
        UNREADABLE
        + f"""
spy = subprocess.run([{find_py_spy()!r}, "dump", "--nonblocking", "--pid", str(os.getpid())], capture_output=True)
note("spy", [os.geteuid() == 0, spy.returncode == 0])
steps(1, 5)
ATTEMPT or hang()
"""
    )
    assert bench.spawn(unprivileged(bench, bench.command(job, "--stall-after", 2))).wait(120) == 0
    assert bench.read("spy") == "[False, False]"
    source, functions = main_stack(bench)
    assert source == "hook" and "hang" in functions


@pytest.mark.slow
def test_a_process_that_keeps_the_gil_gives_its_stack_to_a_signal(bench):
    bench.environment["STALLWATCH_PY_SPY"] = shutil.which("false")
    job = bench.script("import ctypes\ndef stuck(): ctypes.PyDLL(None).sleep(1000); stuck()\nsteps(1, 5); stuck()")
    assert bench.run(job, "--stall-after", 2, restart__max=0) == 124
    source, functions = main_stack(bench)
    assert source == "faulthandler" and "stuck" in functions


@pytest.mark.slow
def test_with_the_hook_off_py_spy_gives_the_stacks(bench):
    job = bench.script("note('hooked', 'stallwatch_hook' in sys.modules); steps(1, 5); hang()")
    assert bench.run(job, "--stall-after", 2, restart__max=0, hook="false") == 124
    source, functions = main_stack(bench)
    assert bench.read("hooked") == "False" and source == "py-spy" and "hang" in functions


@pytest.mark.slow
def test_a_probe_that_hangs_costs_only_its_section(bench):
    spy = bench.folder / "py-spy"
    spy.write_text("#!/bin/sh\nexec sleep 1000\n")
    spy.chmod(0o755)
    bench.environment["STALLWATCH_PY_SPY"] = str(spy)
    assert bench.run(bench.script("steps(1, 5); ATTEMPT or hang()"), "--stall-after", 2, hook="false") == 0
    (snapshot,) = bench.case()["snapshots"]
    assert any("did not answer" in problem for problem in snapshot["problems"].values())
    assert snapshot["memory"] and "futex" in snapshot["processes"][0]["wait_channel"]


def test_the_users_own_sitecustomize_and_path_are_as_without_it(bench):
    (bench.folder / "mine").mkdir()
    (bench.folder / "mine/sitecustomize.py").write_text("MINE = True\n")
    bench.environment["PYTHONPATH"] = str(bench.folder / "mine")
    job = bench.script("import sitecustomize; print(sitecustomize.MINE, sys.path, threading.active_count())")
    assert bench.spawn(job, log="bare-").wait(60) == 0 and bench.run(job) == 0
    assert bench.read("out") == bench.read("bare-out") and bench.read("err") == ""


def other_pythons():
    found = [SYSTEM_PYTHON, *glob.glob(os.path.join(os.path.dirname(sys.base_prefix), "[23].*", "bin", "python"))]
    return [path for path in sorted(found) if os.path.exists(path) and not path.startswith(sys.base_prefix + "/")]


@pytest.mark.slow
@pytest.mark.parametrize("python", other_pythons())
def test_the_job_may_use_another_python(bench, python):
    version = json.loads(subprocess.check_output([python, "-c", "import sys; print(list(sys.version_info[:2]))"]))
    (bench.folder / "old.py").write_text(
        "import os, time\nfor n in (1, 2, 3): print('step %d loss 0.5' % n)\n"
        "if os.environ['STALLWATCH_ATTEMPT'] == '0': time.sleep(1000)\n"
    )
    assert bench.run([python, "old.py"], "--stall-after", 1) == 0
    assert main_stack(bench)[0] == ("hook" if version >= [3, 8] else "py-spy")
    assert all(line.startswith("stallwatch: ") for line in bench.read("err").splitlines())


@pytest.mark.torch
def test_thousands_of_samples_leave_a_ddp_job_unharmed(bench):
    bench.script(
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        def train(length):
            torch.manual_seed(0)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 16))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for _ in range(length):
                optimizer.zero_grad()
                model(torch.randn(8, 16)).square().mean().backward()
                optimizer.step()
            return model.module.weight.sum().item()
        expected = train(20)
        note(f"pid{dist.get_rank()}")
        done = torch.zeros(1)
        while not done:
            assert train(20) == expected
            dist.all_reduce(done.fill_(Path("go").exists()))
        dist.destroy_process_group()
        os._exit(0)  # gloo's threads can abort the interpreter's shutdown
        """
    )
    run = bench.start(torchrun("train.py"))
    pids, token = [bench.pid("pid0"), bench.pid("pid1")], bench.journal()["attempts"][0]["token"]
    places = set()
    for count in range(3000):
        stacks = hook_client.ask_stacks(token, pids[count % 2], 30)
        places |= {frame.function for thread in stacks.threads for frame in thread.frames[:1]}
        if count % 20 < 2:
            hook_client.ask_collectives(token, pids[count % 2], 30)
    bench.touch("go")
    assert run.wait(120) == 0 and bench.report()["incidents"] == []
    assert len(places) > 3 and not re.search("Warning|Error", bench.read("err"))


@pytest.mark.torch
def test_a_compiled_optimizer_step_has_no_more_graph_breaks_than_without_the_hook(bench):
    job = bench.script(
        """
        import torch
        weight = torch.ones(2, requires_grad=True)
        weight.grad = torch.ones(2)
        optimizer = torch.optim.SGD([weight], lr=0.1)
        step = torch.compile(lambda: optimizer.step(), backend="eager")
        for _ in range(12):
            step()
        counters = torch._dynamo.utils.counters
        print(weight.tolist(), sum(counters["graph_break"].values()), counters["stats"]["unique_graphs"])
        """
    )
    assert bench.spawn(job, log="bare-").wait(300) == 0 and bench.run(job) == 0
    assert bench.read("out") == bench.read("bare-out") and "Warning" not in bench.read("err")
