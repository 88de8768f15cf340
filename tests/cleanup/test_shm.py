import os

import pytest

from stallwatch.cleanup.segments import kind_of
from tests.cleanup.box import MAP, NEW_PIDS, NOBODY, kept, needs_root, plant

slow = pytest.mark.slow

LEFTOVERS = [
    "000000_barrier",
    "000000_locals",
    "deepspeed_allreduce_buffer_0_127.0.0.1_29500_1",
    "nccl-x7GqLp",
    "psm_9f3c01ab",
    "sem.mp-k2_x9abc",
    "torch_31337_2715043190_4",
]
USER_DATA = [
    "000000_images",
    "000000_locals.bak",
    "000000_locals\n",
    "0000000_locals",
    "deepspeed_allreduce_buffer_notes",
    "nccl-traces",
    "nccl-tests.tar",
    "psm_20250131",
    "psm_dataset",
    "sem.my_queue",
    "torch_2024_01_15",
    "torch_31337_2715043190_4.pt",
    "torch_model.pt",
]
CLOSED_SEGMENT = """
    from multiprocessing.shared_memory import SharedMemory
    segment = SharedMemory(create=True, size=8)
    segment.close()
"""


@pytest.mark.parametrize("name", USER_DATA)
def test_a_name_that_only_resembles_a_known_kind_is_not_one(name):
    assert kind_of(name) is None


def test_dead_segments_go_and_staged_data_stays_even_if_the_job_mapped_it(box):
    for name in (*LEFTOVERS, *USER_DATA, "nccl-AbC123/shard"):
        plant(box.shm / name)
    job = box.python(MAP, "/dev/shm/torch_model.pt")
    holdings = box.record(job)
    box.kill(job)
    assert sorted(box.sweep(holdings=holdings)["removed"]) == [f"/dev/shm/{name}" for name in LEFTOVERS]
    assert box.segments() == sorted([*USER_DATA, "nccl-AbC123"])


@slow
@pytest.mark.parametrize("within", [(), NEW_PIDS], ids=["host", "container"])
def test_one_mapped_segment_keeps_its_whole_streaming_set(box, within):
    for name in ("000000_locals", "000000_barrier", "000001_locals"):
        plant(box.shm / name)
    box.python(MAP, "/dev/shm/000000_locals")
    assert box.sweep(within=within)["removed"] == ["/dev/shm/000001_locals"]
    assert box.segments() == ["000000_barrier", "000000_locals"]


@slow
def test_a_semaphore_lives_as_long_as_its_maker(box):
    maker = box.python("import multiprocessing; lock = multiprocessing.get_context('spawn').Lock()")
    [name] = box.segments()
    assert box.sweep()["removed"] == []
    box.kill(maker)
    assert box.sweep()["removed"] == [f"/dev/shm/{name}"]


@slow
def test_a_closed_python_segment_stays_while_its_maker_could_open_it_again(box):
    maker = box.python(CLOSED_SEGMENT)
    [name] = box.segments()
    assert "could have made it" in kept(box.sweep())[name]
    assert "another container" in kept(box.sweep(within=NEW_PIDS))[name]
    box.kill(maker)
    assert "names it" in kept(box.sweep(environment={**box.environment, "DATA": name}))[name]
    reader = box.python("", f"--data={name}")
    assert "was given its name" in kept(box.sweep())[name]
    box.kill(reader)
    assert box.sweep()["removed"] == [f"/dev/shm/{name}"]


@slow
def test_what_our_attempt_made_goes_though_a_neighbour_could_have_but_not_what_it_only_read(box):
    plant(box.shm / "psm_0123abcd", "staged")
    box.python("import multiprocessing.shared_memory")
    job = box.python(
        """
        from multiprocessing.shared_memory import SharedMemory
        segments = SharedMemory(create=True, size=8), SharedMemory("psm_0123" + "abcd")
        """
    )
    holdings = box.record(job)
    box.kill(job)
    assert box.sweep()["removed"] == []
    assert len(box.sweep(holdings=holdings)["removed"]) == 1
    assert box.segments() == ["psm_0123abcd"]


@slow
def test_a_tensor_stays_while_its_maker_lives_or_could_be_out_of_sight(box):
    maker = box.python("")
    name = plant(box.shm / f"torch_{maker.inner_pid}_123456_0").name
    assert "made it" in kept(box.sweep())[name]
    assert "another container" in kept(box.sweep(within=NEW_PIDS))[name]
    box.kill(maker)
    assert box.sweep()["removed"] == [f"/dev/shm/{name}"]


@slow
def test_the_memory_that_a_runtime_made_for_a_container_or_a_pod_is_cleaned(box):
    assert box.run("mount", "-t", "tmpfs", "shm", "/dev/shm").returncode == 0
    tensor, segment = (f"/dev/shm/{plant(box.shm / name).name}" for name in ("torch_999_123456_0", "psm_0123abcd"))
    container = [*NEW_PIDS, "--ipc", "--net"]
    pod = [*container, "env", "KUBERNETES_SERVICE_HOST=unused"]
    assert box.sweep(within=container, dry_run=True)["removed"] == [segment, tensor]
    assert box.sweep(within=pod, dry_run=True)["removed"] == [tensor]

    (box.home / "torch-shm-dir-x").mkdir()
    listen = "import socket; manager = socket.socket(socket.AF_UNIX); manager.bind(sys.argv[1]); manager.listen()"
    box.python(listen, box.home / "torch-shm-dir-x" / "manager.sock")
    pod.remove("--net")
    assert box.sweep(within=pod)["removed"] == []


@slow
@needs_root
def test_each_user_removes_only_their_own_segments(box):
    for name in LEFTOVERS:
        os.chown(plant(box.shm / name), NOBODY, NOBODY)
    assert box.sweep()["removed"] == []
    plant(box.shm / "nccl-R00tsX", mode=0o666)
    box.python(MAP, "/dev/shm/nccl-x7GqLp")  # root's, so its maps cannot be read
    box.sweep(uid=NOBODY)
    assert box.segments() == ["nccl-R00tsX", "nccl-x7GqLp"]


@slow
def test_the_record_forgets_segments_that_are_gone(box):
    job = box.python(MAP, "/dev/shm/nccl-x7GqLp")
    holdings = box.record(job)
    assert [(held["name"], held["made_by_job"]) for held in holdings["segments"]] == [("nccl-x7GqLp", True)]
    (box.shm / "nccl-x7GqLp").unlink()
    holdings = box.record(job, earlier=holdings)
    assert (holdings["segments"], len(holdings["processes"]), len(holdings["extension_roots"])) == ([], 1, 1)
