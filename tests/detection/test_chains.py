"""Real waits are followed to their ends, and the chain is said."""

import fcntl
import json
import os
import re
import sys

import pytest

from stallwatch.cleanup.leftover import Ownership
from stallwatch.hook.environment import hook_environment
from stallwatch.judge.activity import compare
from stallwatch.judge.proof import launcher_is_restarting
from stallwatch.model.events import Event
from stallwatch.model.snapshot import RaisedException
from stallwatch.node.attached import tree_of
from stallwatch.probes.prober import Prober
from stallwatch.probes.process_table import ProcessTable
from stallwatch.system import procfs
from tests.detection.limits import HOLD_UP
from tests.detection.outside import OutsideServer
from tests.support import JOBS, wait_for

CHILD = r"rank 0 waits for its child python\S* \(pid \d+\), which "


@pytest.fixture
def server(bench):
    with OutsideServer() as outside:
        bench.environment |= outside.environment
        yield outside


def acting(action, *layers, seconds=999):
    episode = {"action": action, "layers": layers, "seconds": seconds, "rate": 100_000}
    return [sys.executable, JOBS / "generated.py", "--episode", json.dumps(episode)]


def hooked(bench, job, chain, state="frozen"):
    bench.environment = hook_environment(bench.environment, bench.mark)
    return settles_on(bench.spawn(job).pid, chain, bench.mark, state)


def settles_on(pid, chain, token="", state="frozen"):
    """Sample a job until the chain is this one, and return what was found."""
    prober, seen = Prober(ProcessTable(tree_of(pid)), token), []
    samples = [prober.sample()]

    def found():
        samples.append(prober.sample())
        seen.append(compare(samples[-2:-1], samples[-1:], 0, {}))
        alike = {(each.state, each.open) for each in seen[-3:]} == {(state, seen[-1].open)}
        return len(seen) > 2 and alike and all(re.match(chain, each.reason) for each in seen[-3:])

    try:
        wait_for(found, chain, timeout=60)
    finally:
        print(seen[-1])
        prober.gpu_probe.close()
    return seen[-1]


@pytest.mark.parametrize(
    ("action", "layers", "is_open", "chain"),
    [
        ("server", ["joined_process"], True, CHILD + r"waits for 127\.0\.0\.1:\d+"),
        ("async_server", ["own_server"], True, CHILD + r"waits for 127\.0\.0\.1:\d+"),
        ("unix_server", [], True, r"rank 0 waits for the Unix socket /\S+/socket"),
        ("held_lock", [], True, r"rank 0 waits for the lock on /\S+\.lock, which process \d+ \(\S+\) holds"),
        ("sleep", ["piped_command"], True, CHILD + r"sleeps for another 1\dm"),
        ("own_lock", ["own_server"], False, CHILD + "waits on a lock"),
        ("own_file_lock", [], False, r"rank 0 waits for the lock on /\S+\.lock"),
        ("alarm", [], True, "rank 0 waits on a lock"),
        ("both_receive", [], False, CHILD + "waits on a pipe"),
        ("full_pipe", [], False, r"rank 0 waits for its child head \(pid \d+\), which waits on a pipe"),
    ],
)
def test_from_the_kernel_alone(bench, server, monkeypatch, action, layers, is_open, chain):
    monkeypatch.setenv("STALLWATCH_PY_SPY", "/bin/false")
    found = settles_on(bench.spawn(acting(action, *layers)).pid, chain)
    assert (found.state, found.open) == ("frozen", is_open)


@pytest.mark.parametrize(
    ("wait", "is_open", "chain"),
    [
        ("libc.sem_wait(mapped(os.open('lock.mdb', os.O_RDWR)))", True, r"waits for a lock in /\S+/lock\.mdb"),
        ("libc.sem_wait(mapped(-1))", False, "waits on a lock"),
        ("multiprocessing.get_context('fork').Semaphore(0).acquire()", False, "waits on a lock"),
    ],
)
def test_a_lock_that_any_process_can_map_is_an_open_wait(bench, monkeypatch, wait, is_open, chain):
    monkeypatch.setenv("STALLWATCH_PY_SPY", "/bin/false")
    (bench.folder / "lock.mdb").write_bytes(bytes(64))
    job = bench.script(
        f"""
        import ctypes, mmap, multiprocessing
        libc = ctypes.CDLL(None)

        def mapped(descriptor):
            semaphore = (ctypes.c_char * 64).from_buffer(mmap.mmap(descriptor, 64))
            libc.sem_init(semaphore, 1, 0)
            return semaphore

        {wait}
        """
    )
    assert settles_on(bench.spawn(job).pid, f"rank 0 {chain}").open == is_open


@pytest.mark.parametrize(
    ("thread", "is_open"),
    [
        ("threading.Timer(999, child.kill)", True),
        ("threading.Thread(target=lambda: (time.sleep(999), child.terminate()))", True),
        ("threading.Thread(target=lambda: (time.sleep(999), print('70 W')))", False),
    ],
)
def test_a_wait_for_a_stuck_child_is_open_if_a_thread_may_kill_it(bench, thread, is_open):
    job = bench.script(
        f"""
        child = subprocess.Popen({list(map(str, acting("own_lock")))})
        {thread}.start()
        child.wait()
        """
    )
    chain = r"rank 0 .* its thread .* sleeps for another" if is_open else CHILD + "waits on a lock"
    assert hooked(bench, job, chain).open == is_open


@pytest.mark.parametrize(
    ("producer", "state", "chain"),
    [("sum(itertools.count())", "undecided", "uses"), ("hang()", "frozen", "waits on a lock")],
)
def test_a_managers_queue_leads_to_the_processes_that_share_it(bench, producer, state, chain):
    job = bench.script(
        f"""
        import itertools, multiprocessing
        fork = multiprocessing.get_context("fork")
        results = fork.Manager().Queue()
        fork.Process(target=lambda: {producer}).start()
        results.get()
        """
    )
    found = hooked(bench, job, CHILD + rf"serves a Manager, perhaps for python.*, which {chain}", state)
    assert found.open == (state == "frozen")  # any client that knows its address could fill the queue


def test_an_alarm_with_no_handler_will_end_a_stuck_child(bench):
    child = [sys.executable, "-c", "import signal, threading; signal.alarm(999); threading.Event().wait()"]
    assert hooked(bench, bench.script(f"subprocess.run({child})"), CHILD + "waits on a lock").open


@pytest.mark.parametrize(
    ("wait", "chain"),
    [
        ("ends = multiprocessing.Pipe(); ends[0].recv()", "waits on a pipe that only it holds open"),
        ("asyncio.run(asyncio.Event().wait())", "waits in an event loop"),
    ],
)
def test_a_wait_that_only_its_own_process_can_end_is_closed(bench, wait, chain):
    assert not hooked(bench, bench.script(f"import asyncio, multiprocessing; {wait}"), f"rank 0 {chain}").open


def test_a_polled_lock_names_its_holder(bench):
    with open(bench.folder / "x.lock", "w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        job = bench.script("import filelock; filelock.FileLock('x.lock').acquire()")
        assert hooked(bench, job, rf"rank 0 waits for the lock /\S+/x\.lock \(process {os.getpid()} ").open


def test_a_named_pipe_that_nobody_has_opened_is_an_open_wait(bench):
    job = bench.script("os.mkfifo('orders'); open('orders')")
    assert hooked(bench, job, "rank 0 waits for the other end of a named pipe").open


def test_without_the_right_to_trace_what_cannot_be_told_is_open(bench, monkeypatch):
    read = procfs.read
    monkeypatch.setenv("STALLWATCH_PY_SPY", "/bin/false")
    monkeypatch.setattr(procfs, "read", lambda path: b"" if path.endswith("/syscall") else read(path))
    assert settles_on(bench.spawn(acting("own_lock", "piped_command")).pid, "rank 0 ").open


@pytest.mark.slow
def test_the_chain_is_in_the_notice_in_status_and_in_inspect(bench, server):
    job = bench.script(f"steps(1, 5); subprocess.run({list(map(str, acting('server')))})")
    bench.start(job, stall__min=1, stall__outside=999)
    chain = CHILD + rf"waits for 127\.0\.0\.1:{server.environment['OUTSIDE_PORT']}"
    assert re.search(chain, bench.wait_for_text("err", "may yet end"))
    wait_for(lambda: re.search(chain, " ".join(bench.ask("status", bench.state).stdout.split())), "the chain")
    (rank,) = [each for each in bench.processes() if each.cmdline()[1:] == ["train.py"]]
    assert re.search(chain, bench.ask("inspect", rank.pid, "--seconds", 1).stdout, re.IGNORECASE)
    assert [each["action"] for each in bench.report()["incidents"]] == ["notify"]


@pytest.mark.slow
def test_a_wait_that_was_cut_short_once_is_let_finish(bench):
    run = bench.start(bench.script("steps(1, 5); until('go'); steps(6, 9)"), "--stall-after", 1, stall__outside=6)
    bench.wait_for_text("err", "5 times stall.outside")
    bench.touch("go")
    assert run.wait(120) == 0 and bench.report()["attempts"] == 2


@pytest.mark.torch
def test_a_deadlocked_loader_worker_is_a_closed_wait_though_the_loader_polls(bench):
    job = bench.script(
        """
        from torch.utils.data import DataLoader

        class Samples(list):
            def __getitem__(self, index):
                return hang() if index == 20 else index

        for step, _ in enumerate(DataLoader(Samples(range(99)), num_workers=2), 1):
            steps(step, step)
        """
    )
    assert bench.run(job, "--stall-after", 7, stall__outside=200, restart__max=0) == 124
    evidence = bench.report()["incidents"][-1]["evidence"]
    assert re.search(r"rank 0 waits for its loader worker \d+, which waits on a lock.*\(stall\.after\)", evidence)


@pytest.mark.slow
def test_a_new_counter_that_the_training_thread_prints_is_progress_beside_a_monitor(bench):
    job = bench.script(
        """
        def monitor():
            while not time.sleep(0.2):
                print("the card is at 70 W")

        steps(1, 40, 0.05)
        threading.Thread(target=monitor, daemon=True).start()
        for count in range(1, 75):
            time.sleep(0.2)
            print(f"Rollouts: iteration {count}")
        """
    )
    assert bench.run(job, stall__min=1, stall__outside=HOLD_UP, restart__max=0) == 0
    assert [each for each in bench.report()["incidents"] if each["kind"] == "stall"] == []


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "owner"), [(0.05, "dead"), (999, "unknown")])
def test_a_free_lock_is_no_proof_against_a_waiter_that_seldom_tries_it(bench, monkeypatch, seconds, owner):
    monkeypatch.setattr("stallwatch.cleanup.locks.lock_owner", lambda *_: Ownership("dead", ""))
    holding = "held = filelock.FileLock('x.lock'); held.acquire()"
    waiting = f"filelock.FileLock(os.path.abspath('x.lock')).acquire(timeout=9999, poll_interval={seconds})"
    bench.environment = hook_environment(bench.environment, bench.mark)
    job = bench.spawn(bench.script(f"import filelock; {holding}; {waiting}"))
    prober = Prober(ProcessTable(tree_of(job.pid)), bench.mark)

    def asleep():
        return [each for each in prober.sample().ranks if each.lock and each.main_thread.block.kind == "timer"]

    (rank,) = wait_for(asleep, "the wait for the lock")
    prober.gpu_probe.close()
    assert rank.lock.owner == owner


def test_a_rank_that_came_and_went_between_two_readings_has_departed(bench):
    bench.environment["RANK"] = "0"
    table = ProcessTable(tree_of(bench.spawn(acting("own_lock")).pid))
    (brief := bench.spawn(["true"])).wait()
    table.record(Event("hello", brief.pid, rank=1))
    table.refresh()
    assert [(each.rank, each.how) for each in table.departures] == [(1, "vanished")]


def test_a_lone_script_that_failed_before_the_first_reading_keeps_its_exception(bench):
    (brief := bench.spawn(["true"])).wait()
    table = ProcessTable(tree_of(bench.spawn(["sleep", "100"]).pid))
    table.record(Event("goodbye", brief.pid, how="error", failure=RaisedException("ValueError", "no score")))
    table.refresh()
    assert [(each.how, each.failure.type) for each in table.departures] == [("error", "ValueError")]


def test_a_launcher_whose_ranks_all_came_and_went_between_two_readings_is_between_two_sets(bench):
    launcher = bench.spawn(acting("sleep"))
    prober = Prober(ProcessTable(tree_of(launcher.pid)))
    assert [each.role for each in prober.table.refresh()] == ["rank"]
    for rank in (0, 1):
        (brief := bench.spawn(["true"])).wait()
        prober.table.record(Event("hello", brief.pid, rank=rank, parent=launcher.pid))
    sample = prober.sample()
    prober.gpu_probe.close()
    assert not sample.ranks and launcher_is_restarting([sample])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "post"),
    [
        ("urllib.request", "urllib.request.urlopen(url, body).read()"),
        ("httpx2", "httpx2.post(url, content=body)"),
        ("aiohttp", "asyncio.run(post_in_a_session(body))"),
        ("multiprocessing", "ends = multiprocessing.Pipe(); ends[0].send(body)"),
    ],
)
def test_requests_between_sleeps_are_work_until_they_repeat_themselves(bench, module, post):
    pytest.importorskip(module)
    job = bench.script(
        f"""
        import asyncio, http.server, {module}

        async def post_in_a_session(body):
            async with aiohttp.ClientSession() as session, session.post(url, data=body) as answer:
                await answer.read()

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                self.rfile.read(int(self.headers["Content-Length"]))
                self.send_error(200)

        server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{{server.server_port}}/grade"
        for turn, body in enumerate([b"answer 1", b"answer 2", b"answer 2"]):
            {post}
            note(f"sent{{turn}}")
            until(f"seen{{turn}}")
        """
    )
    bench.environment = hook_environment(bench.environment | {"no_proxy": "*"}, bench.mark)
    prober, samples = Prober(ProcessTable(tree_of(bench.spawn(job).pid)), bench.mark), []

    def answered():
        sample = prober.sample()
        return sample if sample.ranks[0].stack_source == "hook" else None

    for turn in range(3):
        bench.wait_for_text(f"sent{turn}")
        samples.append(wait_for(answered, "the hook's answer"))
        bench.touch(f"seen{turn}")
    prober.gpu_probe.close()
    counts = [each.ranks[0].main_thread.new_requests for each in samples]
    assert 0 < counts[0] < counts[1] == counts[2]
    assert compare(samples[:1], samples[1:2], 0, {}).state == "working"
