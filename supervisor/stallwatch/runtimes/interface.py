"""What the loop needs of a place where a job runs. All that crosses it is plain data, from one node or from many."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from msgspec import Struct

from stallwatch.probes.events import Event
from stallwatch.probes.snapshot import Gpu, Snapshot

if TYPE_CHECKING:
    from stallwatch.cleanup.sweep import Request, Result


class Launch(Struct):
    command: list[str]
    environment: dict[str, str]
    token: str  # marks this attempt's processes and names its sockets
    hook: bool


class Output(Struct):
    channel: int
    data: bytes
    after_gap: bool = False  # earlier bytes were passed on to the user, but not kept for us
    echo: bool = False  # another node counts the same steps, so this is for the log alone


class Update(Struct):
    """What has happened since the last poll."""

    output: list[Output] = []
    output_bytes: int = 0  # in all, so far
    events: list[Event] = []
    blocked: bool = False  # the reader of the job's output is not keeping up
    generation: int = 0  # grows when a launcher replaces all its ranks
    written_files: list[str] = []  # open for writing in the job's processes
    commands: list[tuple[list[str], str]] = []  # of ranks not reported before, each with its folder
    gpus: list[Gpu] = []  # a routine reading, now and then
    lost: str = ""  # says which node has left the attempt for good, so that it cannot go on
    ended: bool = False
    exit_status: int | None = None  # None after the end: it could not be learned


class Runtime(Protocol):
    def start(self, launch: Launch) -> None:
        """Start an attempt, or raise StallwatchError."""

    def rejoin(self, token: str) -> bool:
        """Take over an attempt that an earlier supervisor started. False if it has ended; `poll` then says how."""

    def poll(self, timeout: float) -> Update:
        """Wait until the job ends, `wake` is called, or the time is up."""

    def wake(self) -> None:
        """Safe to call from a signal handler."""

    def sample(self) -> list[Snapshot]:
        """A cheap look, safe to repeat on a healthy job. It is called off the loop's thread."""

    def capture(self, may_signal: bool) -> list[Snapshot]:
        """All that can be learned within the probes' time limits."""

    def pass_on(self, signal: int) -> bool:
        """Hand on a signal that stallwatch was sent. False if the job sent it itself."""

    def ranks_alive(self) -> bool: ...

    def stop(self, grace: float, saving: Callable[[], bool]) -> list[str]:
        """End every process, holding back SIGKILL while `saving`. Names those that would not end."""

    def clean(self, request: "Request") -> "Result": ...

    def release(self) -> int:
        """Let go of an attempt that has ended. Counts the processes that it leaves running."""


@runtime_checkable
class Replaceable(Protocol):
    """A runtime whose nodes come and go while the supervisor stays."""

    def assemble(self, told_to_end: Callable[[], bool]) -> str | None:
        """Wait until every node is there and idle. Or else say why the job can only be observed from now on."""

    def replace(self, hosts: list[str]) -> None:
        """Ask for others in place of these nodes, or of all if none is named."""
