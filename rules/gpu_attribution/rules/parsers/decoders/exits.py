"""Reads how a worker ended, which launchers give by name, by number, as a negative code or as a shell's 128 + n."""

from collections.abc import Mapping

from gpu_attribution.engine.model.definitions import Signature

_SIGNALS = {
    "SIGHUP": 1,
    "Hangup": 1,
    "SIGINT": 2,
    "Interrupt": 2,
    "SIGILL": 4,
    "Illegal instruction": 4,
    "SIGABRT": 6,
    "Aborted": 6,
    "SIGBUS": 7,
    "Bus error": 7,
    "SIGFPE": 8,
    "Floating point exception": 8,
    "SIGKILL": 9,
    "Killed": 9,
    "SIGSEGV": 11,
    "Segmentation fault": 11,
    "SIGTERM": 15,
    "Terminated": 15,
}
SIGNAL_NAMES = {number: name for name, number in _SIGNALS.items() if name.startswith("SIG")}


def decode_exit(signature: Signature, fields: Mapping[str, str]) -> tuple[Signature, Mapping[str, str]]:
    named, code = fields.get("signal", ""), int(fields.get("exit_code", "0")[:6])
    signal = int(named[:3]) if named.isdecimal() else _SIGNALS.get(named)
    signal = signal or (-code if code < 0 else code - 128 if code - 128 in SIGNAL_NAMES else None)
    if signal:
        return signature, {
            **fields,
            "signal": str(signal),
            "ended": f"died of {SIGNAL_NAMES.get(signal, f'signal {signal}')}",
        }
    return signature, {
        **fields,
        "ended": f"exited with code {code}" if code else f"ended ({named})" if named else "ended",
    }
