"""What the states of Slurm, Kubernetes and job.toml mean: how the job ended, and the cause that they imply."""

from gpu_attribution.engine.model.diagnosis import TerminalState

_MEANINGS: tuple[tuple[str, TerminalState, str | None], ...] = (
    ("COMPLETED COMPLETE SUCCEEDED SUCCESS FINISHED PASS", "pass", None),
    ("FAILED FAIL ERROR SPECIAL_EXIT", "fail", None),
    ("NODE_FAIL BOOT_FAIL", "fail", "host.down"),
    # sacct cuts a state to ten characters unless it is asked for more.
    ("OUT_OF_MEMORY OUT_OF_ME OOMKILLED", "fail", "app.host_oom"),
    ("CANCELLED CANCELED", "cancelled", "scheduler.cancelled"),
    ("TIMEOUT DEADLINE DEADLINEEXCEEDED", "timeout", "scheduler.time_limit"),
    ("PREEMPTED", "preempted", "scheduler.preempted"),
    ("EVICTED", "preempted", "scheduler.evicted"),
    ("REQUEUED", "unknown", "scheduler.cancelled"),
    ("RUNNING PENDING SUSPENDED CONFIGURING", "running", None),
)
_TERMINAL_STATES = {word: terminal for words, terminal, _ in _MEANINGS for word in words.split()}
_CAUSES = {word: cause for words, _, cause in _MEANINGS for word in words.split()}


def state_word(state: str | None) -> str:
    """The state without its details: CANCELLED for `CANCELLED by 1000` and for `CANCELLED+`."""
    words = (state or "").upper().split()
    return words[0].rstrip("+") if words else ""


def terminal_state(state: str | None) -> TerminalState:
    return _TERMINAL_STATES.get(state_word(state), "unknown")


def cause_of_state(state: str | None) -> str | None:
    return _CAUSES.get(state_word(state))
