"""The node daemon, with jobs that nobody wrapped."""

import os
import shutil

from stallwatch.journal.places import identity_of
from tests.slurm.batch import RANKS, Batch, line_of_the_hang
from tests.slurm.daemons import QUICK, daemon_on
from tests.slurm.lab import ON_THE_CLUSTER, USERS

pytestmark = ON_THE_CLUSTER

OPT_IN = "--comment=stallwatch"
HANGS = f"srun {RANKS} --steps 10 --fault hang"


def alone_on(host):
    return f"srun {RANKS} --fault hang --on {host}", "-N1", f"--nodelist={host}"


def test_an_unwrapped_job_is_rescued_and_the_others_are_left_running(lab):
    settings = (*QUICK, "stall.startup=15s", "daemon.action=requeue", "daemon.partitions=watched")
    with daemon_on(lab, "n1", *settings) as daemon, daemon_on(lab, "n2", *settings) as second:
        # Slurm itself cannot say where this pattern leads.
        job = Batch(lab, HANGS, OPT_IN, "--output=%N-%4j.log", "--nodelist=n1,n2")
        lab.run("scontrol", "update", f"JobId={job.id}", "AdminComment=the site's own")
        not_opted_in = Batch(lab, *alone_on("n1"), "--partition=watched", user="bob")
        unwatched = Batch(lab, *alone_on("n1"), "--comment=no-stallwatch")
        buffered = Batch(lab, "python -c 'import time; print(1); time.sleep(999)'", OPT_IN, "-N1", "--nodelist=n1")
        wrapped = Batch(lab, f"stallwatch run -- {HANGS}", OPT_IN, "--nodelist=n1,n2")

        daemon.wait_for(f"Job {job.id} of uid 61001: requeued")
        assert job.run("scontrol", "show", "job", job.id).stdout.count("BeginTime") == 0
        assert (job.wait_for_end(), job.field("RestartCnt")) == ("COMPLETED", "1")
        daemon.wait_for(f"Job {not_opted_in.id} of uid 61002: its owner was told")
        daemon.wait_for(f"Job {buffered.id} of uid 61001: its owner was told (no step was ever read")
        daemon.wait_for(f"Job {wrapped.id} is left to its own stallwatch")

    where = f"rank 1 on n2, /opt/jobs/ranks.py:{line_of_the_hang('ranks.py')}"
    assert where in job.text(f"n1-{job.id:0>4}.log.before-requeue-1")
    assert job.field("admin_comment").startswith("the site's own [stallwatch ")
    assert [(each["action"], each["step"]) for each in job.report()["incidents"]] == [("requeue", 4)]
    assert {path.lstat().st_uid for path in job.folder.rglob("*") if path.name != "job.sh"} == {USERS["alice"]}
    assert "only a job with --comment=stallwatch is requeued" in not_opted_in.log
    for other in (not_opted_in, unwatched, buffered, wrapped):
        assert (other.field("State"), other.field("RestartCnt")) == ("RUNNING", "0")
    assert f"job {unwatched.id} " not in daemon.log
    assert "Following" not in second.log  # it is no job's batch host


def test_it_starts_by_observing_and_outlives_its_own_restart_and_the_controller(lab):
    lab.run("python", "/opt/jobs/segment.py", "000009_locals", host="n1", user="alice")
    with daemon_on(lab, "n1", *QUICK) as daemon:
        job = Batch(lab, f"srun {RANKS}", OPT_IN, "--nodelist=n1,n2")
        daemon.wait_for(f"Following job {job.id}")
        job.wait_for(lambda: daemon.pace_of(job).get("step_seconds"), "its pace to be stored")
        daemon.stop("KILL")
        with lab.without_controller():
            daemon.start()
            daemon.wait_for("The controller does not answer")
        job.touch("out/hang")
        daemon.wait_for(f"Job {job.id} of uid 61001: observed")
    (incident,) = daemon.incidents(job)
    assert (incident["action"], incident["culprits"][0]["host"]) == ("notify", "n2")
    assert "otherwise: requeue" in incident["reason"]
    assert (job.field("State"), job.field("admin_comment"), job.reports()) == ("RUNNING", "(null)", [])
    assert "stallwatch" not in job.log
    assert lab.run("ls", "/dev/shm", host="n1").stdout == "000009_locals\n"


def test_it_holds_back_when_many_jobs_on_several_nodes_stall_at_once(lab_without_cgroups):
    lab = lab_without_cgroups  # its own, where no job has stalled before
    settings = (*QUICK, "daemon.action=cancel", "daemon.stalls=1")
    with daemon_on(lab, "n1", *settings, "daemon.action=notify") as first, daemon_on(lab, "n2", *settings) as second:
        earlier = Batch(lab, *alone_on("n1"), OPT_IN)
        first.wait_for(f"Job {earlier.id} of uid 61001: its owner was told")
        job = Batch(lab, *alone_on("n2"), OPT_IN, user="bob")
        second.wait_for("2 jobs have stalled at once")
        assert job.field("State") == "RUNNING"
        lab.run("scontrol", "update", f"JobId={earlier.id}", "AdminComment=")  # as when its stall no longer counts
        assert job.wait_for_end() == "CANCELLED"
    assert "2 jobs have stalled at once" in job.log
    assert "This site cancels stalled jobs" in job.log


def test_a_bad_node_is_left_out_and_drained_up_to_the_cap(lab):
    with daemon_on(lab, "n1", *QUICK, "daemon.action=requeue", "daemon.drain=1") as daemon:
        jobs = [
            Batch(lab, f"srun {RANKS} --steps 10 --fault gpu --on {bad}", OPT_IN, f"--exclude={other}", user=user)
            for user, bad, other in (("alice", "n2", "n3"), ("bob", "n3", "n2"))
        ]
        try:
            daemon.wait_for("Drained node")
            daemon.wait_for("is not drained: stallwatch has drained 1 already")
            drained = lab.run("sinfo", "-hR", "-o", "%N %E").stdout
        finally:
            lab.run("scontrol", "update", "NodeName=n[2-3]", "State=RESUME", check=False)
    assert drained in [
        f"{node} stallwatch: at fault in job {job.id} (gpu-fault)\n"
        for node, job in zip(("n2", "n3"), jobs, strict=True)
    ]


def test_what_a_user_controls_gives_the_user_nothing_of_roots(lab):
    secret, protected = lab.folder / "secret.yaml", lab.folder / "protected"
    secret.write_text("mode: only-root-knows-this\n")
    secret.chmod(0o600)
    protected.write_text("untouched")
    drop_box = lab.folder / "drop-box.log"  # all may write to it, and only root may read it
    drop_box.write_text("step 777/1000 loss 0.5\n")
    drop_box.chmod(0o622)
    script, *place = alone_on("n1")
    comment = f"--comment=stallwatch $(touch {protected}.new) |\n1|1|RUNNING|"
    with daemon_on(lab, "n1", *QUICK, "stall.startup=3s", "daemon.action=requeue") as daemon:
        with_policy = Batch(lab, f"export STALLWATCH_POLICY={secret}\n{script}", *place, OPT_IN)
        links = f"ln -sf {protected} slurm-$SLURM_JOB_ID.out.before-requeue-1\nln -sfn {lab.folder}/log state"
        with_links = Batch(lab, f"{links}\n{script} --steps 10", *place, comment)
        unreadable = Batch(lab, f"exec >>{drop_box} 2>&1\nsrun sleep 1000", *place, OPT_IN, "--no-requeue", user="bob")
        daemon.wait_for(f"Job {with_policy.id} is left alone for now")
        daemon.wait_for(f"Job {with_links.id} of uid 61001: requeued")
        daemon.wait_for(f"Job {unreadable.id} of uid 61002: its owner was told")
        held_open = lab.run("ls", "-l", f"/proc/{daemon.pid}/fd", host="n1").stdout
    assert "Permission denied" in daemon.log and "only-root-knows" not in daemon.log
    assert protected.read_text() == "untouched" and not os.path.exists(f"{protected}.new")
    assert not (lab.folder / "log/stallwatch").exists()
    # Its record went to the fallback, which outlives the lab, under a name that no other job with this id has.
    place = identity_of(["lab"], str(with_links.folder))
    shutil.rmtree(f"/tmp/stallwatch-{USERS['alice']}/slurm{with_links.id}-daemon-{place}")
    assert daemon.incidents(unreadable)[0]["step"] is None
    assert f"slurm-{with_policy.id}.out" in held_open and str(drop_box) not in held_open


def test_its_sweep_removes_a_dead_segment_of_a_jobs_owner_and_old_records_and_nothing_else(lab):
    incidents = lab.folder / "daemon-n3/incidents"
    incidents.mkdir(parents=True)
    for name in ("1-1.json", "2-2.json"):
        (incidents / name).write_text("{}")
    os.utime(incidents / "1-1.json", (0, 0))
    for user, name in (("alice", "000007_locals"), ("bob", "000008_locals"), ("alice", "staged.bin")):
        lab.run("touch", "-d", "1 minute ago", f"/dev/shm/{name}", host="n3", user=user)
    with daemon_on(lab, "n3", *QUICK, "stall.after=1s", "daemon.action=notify") as daemon:
        job = Batch(lab, "sleep 999", "-N1", "--nodelist=n3")
        daemon.wait_for("For uid 61001, removed /dev/shm/000007_locals")
    assert lab.run("ls", "/dev/shm", host="n3").stdout.split() == ["000008_locals", "staged.bin"]
    assert (os.listdir(incidents), job.field("State")) == (["2-2.json"], "RUNNING")
