from gpu_attribution.engine.model.diagnosis import TerminalState

_STATES: dict[TerminalState, str] = {
    "pass": "COMPLETED COMPLETE SUCCEEDED SUCCESS FINISHED PASS",
    "fail": "FAILED FAIL ERROR NODE_FAIL BOOT_FAIL OUT_OF_MEMORY OUT_OF_ME OOMKILLED SPECIAL_EXIT",
    "cancelled": "CANCELLED CANCELED",
    "timeout": "TIMEOUT DEADLINE DEADLINEEXCEEDED",
    "preempted": "PREEMPTED EVICTED",
    "running": "RUNNING PENDING SUSPENDED CONFIGURING",
}


def terminal_state(word: str | None) -> TerminalState:
    first = (word or "").upper().partition(" ")[0].rstrip("+")
    return next((state for state, words in _STATES.items() if first in words.split()), "unknown")
