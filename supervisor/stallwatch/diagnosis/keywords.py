"""Classifies a line by its signature or else by keywords: a subject and a problem, in any order and spelling."""

import re
from collections.abc import Iterable, Iterator

from stallwatch.diagnosis.signatures import HARMLESS, SIGNATURES, SUSPECT, Signature, Weight
from stallwatch.diagnosis.tracebacks import SOURCE_LINE, Traceback

_DEVICE = (
    r"\b(?:cuda|cublas|cudnn|gpus?|hip|rocm|amdgpu|nvrm|[xtnhi]pu|hbm|vram|device"
    r"|accelerator|metal|nrt|neuron|mem.fraction)\b"
)
_LACK = r"(?:out.of|insufficient|not enough|not have enough|exhausted|ran short of)"
_NO_MEMORY = (
    rf"{_LACK}.(?:\w+ ){{0,2}}(?:memory|vram|ram|hbm)\b|(?:memory|vram|hbm) (?:is |was )?exhausted|\boom\b"
    r"|(?:fail\w*|unable|cannot|could not|can't) (?:to )?[mc]?alloc|alloc\w* (?:\S+ ){0,3}(?:fail|error)"
)
_SHM = r"/dev/shm|(?<!gpu )shared.memory|\bshm\b"
_CHECKPOINT = r"checkpoint(?!ing| error)|ckpt|snapshot|\.(?:safetensors|distcp|pdparams|nemo)\b"
_TIMEOUT = r"time[ds]? ?out(?:ed)?\b(?! ?[=:'] ?\d)|deadline exceeded|did not (?:arrive|respond|reach|complete|finish)"
_NO_CONNECTION = r"(?:fail\w*|unable|cannot|could not|can't) (?:to )?(?:connect|reach|join|contact)"

# fmt: off
_KEYWORDS = (
    ("time-limit", r"wall.?(?:time|clock)"
     r"|(?:execut\w+|running|elapsed?|job(?:'s)?|attempt|allocation|session) (?:time|duration)",
     r"exceeded|reached|expired|used up"),
    ("preempted", r"\bpreemption\b", r"interrupted|terminat|stopp|killed|due to|exiting|caught"),
    ("preempted", r"low.priority|\bspot\b|preemptible|host ec2|higher.priority",
     r"reclaimed|terminated|evicted|deallocated|taken (?:back|away)|displaced|stopped"),
    ("stale-shm", _SHM, r"left.?over|left (?:behind|by)|(?:previous|earlier|prior) (?:run|job)|\bexists|stale|orphan"),
    ("cuda-oom", r"shared memory", r"hardware limit"),
    ("shm-full", _SHM, rf"{_LACK}|\bfull\b|too (?:small|little)"),
    ("cuda-oom", _DEVICE, rf"{_NO_MEMORY}|(?:not enough|out of) resources(?!: shared)|(?:memory|vram) is ?n.t enough"
     r"|enough (?:gpu )?v?ram"
     r"|(?:memory|space)\b.{0,60}\b(?:exceed|insufficient)|exceed\w* .{0,40}\b(?:hbm|memory) (?:capacity|limit)"),
    ("host-oom", r"\b(?:memory|v?mem|(?:vm )?rss|ram|oomd)\b",
     r"killed|killing|sending sig|exceed\w* (?:\S+ ){0,3}(?:limit|budget|quota)|(?:limit|budget|quota) exceeded"),
    ("host-oom", r"\b(?:memory|ram|bytes|[gm]i?b)\b", _NO_MEMORY),
    ("gpu-fault", _DEVICE,
     r"\becc error|uncorrectable|(?:hardware|hw) (?:err|fault|fail|exception)|over.?temperature|thermal shutdown"
     r"|not responding|failed to respond|unresponsive|(?:device|gpu) reset|parity|(?:fell|dropped) off|unhealthy"
     r"|init adapter failed|disappeared"),
    ("disk-full", r"\b(?:disk|space|quota|storage|volume|file ?system|inodes?)\b",
     rf"{_LACK} (?:\w+ )?(?:disk|space|storage|inodes)|(?:disk|storage|bucket) quota (?:\w+ )?(?:exceeded|reached)"
     r"|(?:disk|volume|storage|file ?system)\b.{0,40} (?:is )?full\b"),
    ("port-in-use", r"\bport\b|\baddress\b|\bsocket\b",
     r"occupied|in use|\btaken|\bbusy|already (?:being )?(?:bound|used|listening)|only one usage|\bbind(?:ing)?\b"
     r"|start the grpc"
     r"|(?:another|other|different) (?:process|program|application|job)|find (?:an? )?(?:free|empty|open|available)"),
    ("stale-lock", r"lock ?file|[./]lock\b|file lock|\block on\b|\blocked\b",
     r"\bexists|already|\bheld\b|stale|timed out|\brm\b|remove|delete|another process|gave up|unable to lock"
     r"|database is locked"),
    ("extension-build", r"\b(?:kernels?|extensions?|cuda|jit|nvrtc|cython|ops?|nvcc|triton|libdevice|plugin)\b|c\+\+"
     r"|\.(?:cu|cpp|so)\b",
     r"(?:fail\w*|unable|could not|cannot) (?:to )?(?:compile|build)|(?:compil\w+|build) (?:failed|exception)"
     r"|(?:codegen|nvcc returned an) error|compilation error|libdevice not|(?:module|setup) failed"
     r"|(?:compiled|built) (?:with|for|against) .{0,80}(?:not match|different|mismatch|incompatible)"),
    ("torn-checkpoint", _CHECKPOINT,
     r"(?:checksum|crc|hash|digest) (?:mismatch|error|fail)|unexpected (?:end|eof)|invalid metadata|damaged|malformed"
     r"|\b(?:zero|0) bytes|half.written|(?:not|never) (?:been )?(?:committed|finali[sz]ed|fully written|complete)"
     r"|\d of \d+ shards|missing (?:\S+ ){0,3}shards?|shards? (?:\S+ ){0,3}missing"),
    ("nan-loss", r"\b(?:loss(?:es)?|grads?|gradients?|logits|training|weights?|activations?|predictions?|histogram"
     r"|tensor|outputs?|boxes[12]?|elbo|cost)\b",
     r"\bna ?ns?\b|non.?finite|not finite|\bdiverged|exploded|scale (?:is )?(?:too small|dropped below)"),
    ("network", r"\b(?:link|nic|fabric|infiniband|rdma|roce|psm\d?|hca|interconnect|network)\b",
     r"\b(?:down|failure|flap\w*|unreachable|lost|outage)\b|not be reached"),
    ("rendezvous", r"bootstrap|tracker|head node|\bmaster\b|coordinator|\bchief\b|process group|tcp store|to gcs at",
     rf"{_NO_CONNECTION}|{_TIMEOUT}|no socket interface"),
    ("rank-divergence", r"\branks\b|\brank ?\d.*\brank ?\d|another rank", r"mismatch|inconsistent|disagree|differ"),
    ("rendezvous", r"\b(?:workers|nodes|ranks|hosts|processes|peers|replicas|tasks|daemons)\b",
     r"timed out waiting for \w+ to (?:start|connect|join)|unable to reliably start|"
     r"only \d+ ?(?:of|/|out of) ?\d+ .{0,30}(?:registered|joined|connected|started|came up)|never joined"),
    ("collective-timeout", r"\b(?:dispatch|combine|broadcast|all.?(?:to.?all|reduce|gather)|peers?|p2p|recv)\b"
     r"|(?:other|remote) rank|\bgloo\b|\ball (?:processes|ranks|workers|hosts)|\brpc\b|\bsync\b", _TIMEOUT),
    ("network", r"\b(?:https?|url|s3|gcs|aws|bucket|hub|curl|(?:down|up)load\w*|requests?|server|service|endpoint)\b",
     rf"{_TIMEOUT}|timeout was reached|{_NO_CONNECTION}|connection (?:error|reset|closed|abort|broken|lost)"
     r"|(?:after \d+|max(?:imum)?) (?:retries|attempts)|(?:check your|network) (?:internet )?(?:connection|error)"
     r"|retry (?:the )?download|resolve host|closed the connection|request rate|rate limit|temporarily unavailable"
     r"|exit (?:6|7|18|28|35|52|56)\b"),
    ("dead-rank", r"\b(?:sub)?process(?:es)?\b|\bworkers?\b",
     r"(?:abruptly|unexpectedly) (?:died|terminated|exit)|died (?:or|unexp)"
     r"|(?:process|worker)s? (?:died|is dead|(?:is|are) no longer alive)"),
)
# fmt: on
_COMPILED = [(cause, re.compile(subject), re.compile(problem)) for cause, subject, problem in _KEYWORDS]
# These may follow from another rank's failure.
_SYMPTOMS = ("rendezvous", "collective-timeout", "host-oom", "network")
_WORD_BREAK = re.compile(r"_|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_SEVERE = re.compile(
    r"(?:error|fatal|failed|unable to|caught|aborting|kill(?:ed|ing)|terminat(?:ed|ing|ion)|exceed(?:s|ed|ing)"
    r"|exception|crashed|interrupted|exit(?:ed|ing)|stopping|giving up|sending sig(?:term|kill))\b|^\W*[ef]\d{3,4} \d"
)
# Figures and settings that happen to name a problem.
_ROUTINE = re.compile(r"loss\W{1,4}\d|(?:error|fail|oom|nan)[\w ]{0,20}?[:= ] ?(?:0|false|true|none)(?:$|[,;| ])")
# What launchers and log collectors put before every line.
_PREFIX = re.compile(
    r"(?i)^(?:\d{4}-\d\d-\d\dt[\d:.]{8,18}z |std(?:out|err) [fp] |[\w.-]{0,60}\d(?::| +\|) "
    r"|\[(?:rank|default|pod/)[^]]{0,80}\]:? ?|\([^()]{0,60}pid=[^()]{1,60}\) ){1,4}"
)
# A library's list of what may have happened is no evidence of what did.
_GUESSES = re.compile(
    r"(?i)(?:common|potential|possible) (?:root )?(?:causes?|reasons)\b"
    r"|this (?:can|could|may) (?:be caused by|be due to|happen)"
)
_LIST_ITEM = re.compile(r"(?:\(\w{1,20}\) )?\s{0,8}(?:[-*]|\(?\d[.)]) ")
_ABOUT_AN_ARGUMENT = re.compile(r"\b(?:must|should|has to|expected|requires?|supported|argument|unknown|set to)\b")


def signature_of(line: str, ended: Traceback | None) -> Signature | None:
    """Match a line, which may be the first of an exception, against the signatures and then by keywords."""
    line = _GUESSES.split(line, 1)[0]
    line = _PREFIX.sub("", line)
    lowered, raised = line.lower(), bool(ended and ended.frames)
    if not raised and (not SUSPECT.search(lowered) or HARMLESS.search(lowered)):
        return None
    known = next((signature for signature in SIGNATURES if signature.pattern.search(lowered)), None)
    if known and known.weight > Weight.SECONDARY:
        return known
    if ended and ended.type != "RuntimeError" and _ABOUT_AN_ARGUMENT.search(lowered.partition(". ")[0]):
        return known
    return _match_keywords(line, raised) or known


def without_guesses(lines: Iterable[str]) -> Iterator[str]:
    """Leave out the items of a list of what may have happened."""
    listing = False
    for line in lines:
        if not (listing and _LIST_ITEM.match(_PREFIX.sub("", line))):
            listing = bool(_GUESSES.search(line[-80:]))
            yield line


def _match_keywords(text: str, raised: bool) -> Signature | None:
    """Match a line by keywords. One that is no exception must read as severe, and yields to firmer evidence."""
    words = _WORD_BREAK.sub(" ", SOURCE_LINE.sub("", text)).lower()
    if not raised and (not _SEVERE.search(text.lower()) or _ROUTINE.search(words)):
        return None
    for cause, subject, problem in _COMPILED:
        if subject.search(words) and problem.search(words):
            weight = Weight.ROOT if raised and cause not in _SYMPTOMS else Weight.SYMPTOM
            return Signature(cause, Weight.SECONDARY if cause == "dead-rank" else weight, problem)
    return None
