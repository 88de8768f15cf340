"""Fits a cause's headline and advice to the error that showed it."""

import re
from collections.abc import Sequence

from stallwatch.diagnosis.clues import Clue
from stallwatch.diagnosis.exceptions import STORAGE_FAULT, while_loading, wrong_kind_of_path
from stallwatch.diagnosis.signatures import Weight
from stallwatch.model.causes import KNOWN_CAUSES
from stallwatch.model.frames import reads_input, user_frame

_KILLED = "A lack of memory may have ended a process"
_UNKNOWN_ERROR = "stallwatch does not know whether this error comes from the code, the data or the machine."
_WANTS_A_FILE = (
    "The script wants a file inside that directory. "
    "For a restart, name the file, as in --resume-args '--resume {checkpoint}/lit_model.pth'."
)
_WANTS_A_DIRECTORY = (
    "The script wants a directory, but part of that path is a file. For a restart, take any file name after "
    "{checkpoint} out of --resume-args, or have checkpoints.glob match the directory."
)
# A number is a server's status only beside such words: it may as well be an index, a port or a pid.
_STATUS = r"(?i:(?:http\w*|status|code|error|response)\W{{1,4}}(?:{0})\b|\b(?:{0})\W{{1,3}}(?:client error|{1}))"
_REFUSED, _LIMITED = _STATUS.format("40[134]", "unauth|forbidden|not found"), _STATUS.format("429", "rate")
# A report of a kill may quote the command, in which `bloom` or `--memory` shows nothing.
_KILLED_COMMAND = r"(?<=\d) Killed +(?!process \d).*|of binary: .*"
# Where the usual advice would be untrue: a cause, words in its error, and what to say instead. The first row wins.
_SPECIFIC = (
    ("user-error", r"circular import|relative import", "Mend that import, or how the script is started."),
    ("user-error", r"No module named|ImportError|command not found",
     "Install what is missing, or a release that fits, in the environment that the job runs in."),
    ("user-error", r"Assertion `|device-side assert|illegal.(?:memory|address)|[Mm]emory access fault",
     "A kernel failed, most often on an index or a label that is out of range. The error surfaces at a later line: "
     "CUDA_LAUNCH_BLOCKING=1 shows the right one."),
    ("user-error", _REFUSED + r"|GatedRepo|RepositoryNotFound|AccessDenied|NoSuch(?:Key|Bucket)|NoCredentials",
     "The server refused the request: check the name that was asked for, and the job's credentials."),
    ("user-error", r"Too many open files", "Raise the limit with `ulimit -n`, or close files sooner."),
    ("user-error", r"No such file|Permission denied|can't open file",
     "Check that path, and the job's right to it, on the host where the job runs."),
    ("user-error", r"error: (?:unrecognized|the following|argument)|[Nn]o such option|Flags parsing|^srun: ",
     "Correct the command line."),
    ("unknown", r"^(?:ImportError|ModuleNotFoundError)",
     "A module did not load. Check that its build and its release fit the other packages, on the host of the job."),
    ("network", STORAGE_FAULT.pattern + "|Stale file handle",
     "The storage or a server failed a request. If that goes on, check the mount or the link on that host."),
    ("network", _LIMITED + r"|[Tt]oo ?[Mm]any ?[Rr]equests|SlowDown|Throttling",
     "The server limits the rate of requests: use fewer workers, or copy the data before the job starts."),
    ("disk-full", STORAGE_FAULT.pattern + "|Read-only file system",
     "The storage refused the write, though it may not be full: check the mount. The newest save may be incomplete."),
    ("dead-rank", r"(?i)SIG(?:SEGV|BUS|ILL|FPE|ABRT)|segmentation (?:fault|violation)|bus error|illegal instr"
     r"|code\W+-(?:4|7|8|11)\b|free\(\)|double free",
     "Native code crashed. Look at the last call that the process made, and at the kernel's log on its host."),
    ("torn-checkpoint", r"(?<!not )exists|not empty",
     "An earlier save is in the way of this one. If `stallwatch checkpoints DIR` calls it incomplete, move it aside."),
    ("extension-build", r"undefined symbol|not found \(required by|DLL load|No module named|no kernel image",
     "It was built for another torch, CUDA or system, or not at all: build or install it again in this environment."),
)  # fmt: skip


def headline_for(clue: Clue) -> str:
    report = re.sub(_KILLED_COMMAND, "", clue.text)
    if clue.cause == "host-oom" and not re.search(r"(?i)mem|oom|alloc|paging", report):
        return _KILLED
    if clue.cause == "unknown" and clue.exception.endswith("KeyboardInterrupt"):
        return "The job was interrupted"
    return KNOWN_CAUSES[clue.cause].headline


def advice_on_given_path(log: str, checkpoint: str, resume_args: Sequence[str]) -> list[str]:
    """Advise a job that took the checkpoint that it was given for the wrong kind of path. Empty if it did not."""
    path = re.escape(checkpoint)
    if re.search(rf"Is a directory: .?{path}/?['\"]", log):
        return [_WANTS_A_FILE]
    if not re.search(rf"Not a directory: .?{path}[/'\"]", log):
        return []
    if any("{checkpoint}/" in word for word in resume_args):
        return [_WANTS_A_DIRECTORY]
    return [
        f"The script wants a folder, and was given the file {checkpoint}. No placeholder stands for that file's "
        "folder: have checkpoints.glob match the folders, or name a complete one in --resume-args."
    ]


def advice_for(clue: Clue) -> list[str]:
    if clue.cause == "user-error" and wrong_kind_of_path(clue.text) and while_loading(clue.frames):
        return [_WANTS_A_FILE if re.search("IsADirectory|Is a directory", clue.text) else _WANTS_A_DIRECTORY]
    for cause, words, advice in _SPECIFIC:
        if cause == clue.cause and re.search(words, clue.text):
            return [advice]
    if clue.cause == "dead-rank" and clue.weight == Weight.SECONDARY:
        return [
            "This error only follows from the end of another process, a rank or a worker. "
            "Look for what ended that one in its own output, and in the kernel's log on its host."
        ]
    if clue.cause == "unknown" and clue.weight > Weight.EXIT:
        on_gpu = re.search(r"(?i)cuda|cublas|cudnn", clue.text)
        hint = "NCCL_DEBUG=WARN makes NCCL say more." if "nccl" in clue.text.lower() else ""
        hint = hint or ("CUDA_LAUNCH_BLOCKING=1 shows the call that failed." if on_gpu else "")
        return [f"{_UNKNOWN_ERROR} {hint}".strip(), KNOWN_CAUSES["unknown"].advice[-1]]
    if clue.cause == "user-error" and not user_frame(clue.frames):
        return ["Check the settings and the data that the message speaks of."]
    if clue.cause == "user-error" and while_loading(clue.frames):
        return ["It failed while it loaded a checkpoint: check which one, and that it fits this code and its settings."]
    if clue.cause == "user-error" and reads_input(clue.frames):
        return ["It failed while it read its data: mend the code at that line, or the sample that it was reading."]
    if clue.cause == "host-oom" and headline_for(clue) == _KILLED:
        return [
            "The kernel's log on that host says if it was for memory. If so, ask for more RAM, or use fewer workers."
        ]
    return list(KNOWN_CAUSES[clue.cause].advice)
