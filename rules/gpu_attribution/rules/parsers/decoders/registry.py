"""The decoders that a signature or a metric can name, and the decoder of exit statuses."""

from collections.abc import Mapping

from gpu_attribution.engine.model.definitions import Decoded, Decoder, Signature
from gpu_attribution.rules.parsers.decoders import xid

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
_SIGNAL_NAMES = {number: name for name, number in _SIGNALS.items() if name.startswith("SIG")}


def decode_exit(signature: Signature, fields: Mapping[str, str]) -> Decoded:
    """Says in `ended` how a worker ended, and gives the number of its `signal` if it died of one."""
    printed_signal, code = fields.get("signal", ""), int(fields.get("exit_code", "0")[:6])
    if signal := _find_signal(printed_signal, code):
        name = _SIGNAL_NAMES.get(signal, f"signal {signal}")
        return signature, {**fields, "signal": str(signal), "ended": f"died of {name}"}
    if code:
        return signature, {**fields, "ended": f"exited with code {code}"}
    return signature, {**fields, "ended": f"ended ({printed_signal})" if printed_signal else "ended"}


def _find_signal(printed: str, exit_code: int) -> int | None:
    """Launchers give a signal by name, by number, as a negative exit code, or as the shell's 128 + n."""
    signal = int(printed[:3]) if printed.isdecimal() else _SIGNALS.get(printed)
    if signal:
        return signal
    if exit_code < 0:
        return -exit_code
    return exit_code - 128 if exit_code - 128 in _SIGNAL_NAMES else None


DECODERS: dict[str, Decoder] = {
    "exit": decode_exit,
    "gpu-labels": xid.decode_gpu_labels,
    "pci-address": xid.decode_address,
    "sxid": xid.decode_sxid,
    "xid": xid.decode_xid,
    "xid-gauge": xid.decode_xid_gauge,
}
# The fields that each decoder adds to an event. They count towards the fields that its tags require.
DECODER_FIELDS = {
    "exit": ("ended",),
    "gpu-labels": ("device", "gpu"),
    "pci-address": ("device",),
    "sxid": ("label", "what", "switch", "class"),
    "xid": ("label", "what"),
    "xid-gauge": ("label", "what", "code", "device", "gpu"),
}
