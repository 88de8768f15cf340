"""The causes of failure, shared by the diagnosis, the policy's rules and the reports, each with its usual advice."""


class Cause:
    """How a cause is described. It is `transient` if a plain restart may well get past it."""

    def __init__(self, headline: str, *advice: str, transient: bool = False) -> None:
        self.headline, self.advice, self.transient = headline, advice, transient


KNOWN_CAUSES = {
    "busy-loop": Cause(
        "The job burns CPU and makes no progress",
        "Check the exit condition of the loop at that line. If it is real work, raise stall.busy or call heartbeat().",
    ),
    "collective-timeout": Cause(
        "A collective never finished",
        "The rank that reports a timeout is the one that waited: look for a rank that was late, or for a bad link.",
        "If one rank does long work alone, such as tokenising, do it before the launch or raise the group's timeout.",
        transient=True,
    ),
    "cuda-oom": Cause(
        "The GPU ran out of memory",
        "Lower the micro-batch size or the sequence length, or turn on activation checkpointing or sharding.",
        "If the same settings used to fit, look for another process on the card.",
    ),
    "dead-rank": Cause(
        "A process of the job died",
        "Read that rank's own output, and the kernel's log on its host, for an out-of-memory kill or a native crash.",
        transient=True,
    ),
    "disk-full": Cause(
        "A write to storage failed",
        "Free space or raise the quota (inodes count too), and keep fewer checkpoints. The newest may be incomplete.",
    ),
    "ended-early": Cause(
        "The restarted job ended short of its total",
        "Unless it stops early on purpose, check how it resumes: a restored counter, sampler or schedule may leave it "
        "nothing to do. Then go on with `stallwatch run --continue`.",
    ),
    "exit-hang": Cause(
        "The work is done but the job does not exit",
        "Close loggers, loader workers and threads before the script ends, and destroy the process group on all ranks.",
    ),
    "extension-build": Cause(
        "An extension did not build or load",
        "Read the compiler's first error: the later ones only follow from it.",
        "Check that the compiler and the CUDA toolkit match this torch, or install the extension prebuilt.",
    ),
    "gpu-fault": Cause(
        "A GPU failed",
        "Move the job to another node, and give the host's Xid and ECC records to its administrator.",
        transient=True,
    ),
    "host-oom": Cause(
        "The host ran out of memory",
        "Ask for more RAM, or use fewer loader workers and less offloading. A save that gathers the model needs most.",
    ),
    "input-stall": Cause(
        "A rank is waiting for its data",
        "Check the storage or service behind that line, and give its reads a timeout.",
        "If it recurs, try num_workers=0: a worker forked while a lock was held never wakes.",
        transient=True,
    ),
    "resume-ignored": Cause(
        "The restarted job began again from step 0",
        "Give --resume-args '--your-flag {checkpoint}'; a shell script must pass its arguments on with \"$@\".",
        'Or load os.environ.get("STALLWATCH_CHECKPOINT"), as in trainer.train(resume_from_checkpoint=...).',
    ),
    "slowdown": Cause(
        "Steps go on, but far more slowly than before",
        "Look for a throttled GPU, slow storage, or a neighbour on the same host.",
    ),
    "nan-loss": Cause(
        "The loss or the gradients have blown up, or are not finite",
        "Resume from before the divergence with a lower learning rate, gradient clipping, or bf16 in place of fp16.",
    ),
    "network": Cause(
        "The network or the storage failed",
        "A restart usually gets past it. If the same host or service is named again, have its link checked.",
        transient=True,
    ),
    "port-in-use": Cause(
        "A port was already taken",
        "End the earlier run that still holds the port, or give each job a port of its own (--master-port).",
        transient=True,
    ),
    "preempted": Cause(
        "The scheduler took the nodes back",
        "Nothing is wrong with the job. Make it requeueable, and save often enough for the notice that you get.",
        transient=True,
    ),
    "rank-divergence": Cause(
        "The ranks disagree on what comes next",
        "Every rank must make the same collective calls in the same order: look for a branch on the rank or the data.",
    ),
    "rendezvous": Cause(
        "The ranks never formed a group",
        "Check that as many ranks start as the world size says, and that all can reach MASTER_ADDR and MASTER_PORT.",
        transient=True,
    ),
    "shm-full": Cause(
        "Shared memory is too small",
        "Enlarge /dev/shm (docker --shm-size; on Kubernetes an emptyDir with medium Memory), or use fewer workers.",
    ),
    "stale-lock": Cause(
        "The job waits on a lock file that nobody will release",
        "If no process holds the lock and it is still there, stop the job and remove it: `stallwatch clean` does.",
        "Where jobs share a cache, give each its own, as with TORCH_EXTENSIONS_DIR.",
        transient=True,
    ),
    "stale-shm": Cause(
        "Shared memory left by an earlier run is in the way",
        "Stop the job, remove the stale shared memory (`stallwatch clean` does), and start it again.",
        transient=True,
    ),
    "time-limit": Cause(
        "The allocation's time ran out",
        "Submit the job again to resume it, or ask for more time.",
    ),
    "torn-checkpoint": Cause(
        "A checkpoint is incomplete",
        "Move it aside and resume from the one before; `stallwatch checkpoints DIR` says which are complete.",
    ),
    "unknown": Cause(
        "The job failed",
        "The output does not say why. If the job writes other logs, read those.",
        "If it fails at the same place again, look at the code and the data there.",
    ),
    "user-error": Cause(
        "The training code failed",
        "Mend the error at that line, or the setting or the data that leads to it.",
    ),
    "waiting-for-input": Cause(
        "The job waits for a person",
        "Remove the prompt or breakpoint, or answer it beforehand with a flag or a variable.",
    ),
}
CAUSES = tuple(sorted(KNOWN_CAUSES))

NO_CHECKPOINT = "No checkpoint to resume from was found."
FROM_STEP_0 = "No checkpoint to resume from was found: unless the job finds one itself, a restart begins at step 0."
