"""The decoders that a signature or a metric can name, and the decoder of exit statuses."""

from collections.abc import Mapping

from gpu_attribution.engine.model.definitions import Decoded, Decoder, Signature
from gpu_attribution.rules.parsers.decoders import xid

# By number: a signal's name, and the shell's word for it.
_SIGNALS = {
    1: ("SIGHUP", "Hangup"),
    2: ("SIGINT", "Interrupt"),
    4: ("SIGILL", "Illegal instruction"),
    6: ("SIGABRT", "Aborted"),
    7: ("SIGBUS", "Bus error"),
    8: ("SIGFPE", "Floating point exception"),
    9: ("SIGKILL", "Killed"),
    11: ("SIGSEGV", "Segmentation fault"),
    15: ("SIGTERM", "Terminated"),
}
_SIGNAL_NUMBERS = {name: number for number, names in _SIGNALS.items() for name in names}


def decode_exit(signature: Signature, fields: Mapping[str, str]) -> Decoded:
    """Says in `ended` how a worker ended, and gives the number of its `signal` if it died of one."""
    printed_signal, code = fields.get("signal", ""), int(fields.get("exit_code", "0")[:6])
    if signal := _find_signal(printed_signal, code):
        name = _SIGNALS[signal][0] if signal in _SIGNALS else f"signal {signal}"
        return signature, {**fields, "signal": str(signal), "ended": f"died of {name}"}
    if code:
        return signature, {**fields, "ended": f"exited with code {code}"}
    return signature, {**fields, "ended": f"ended ({printed_signal})" if printed_signal else "ended"}


def _find_signal(printed: str, exit_code: int) -> int | None:
    """Launchers give a signal by name, by number, as a negative exit code, or as the shell's 128 + n."""
    signal = int(printed[:3]) if printed.isdecimal() else _SIGNAL_NUMBERS.get(printed)
    if signal:
        return signal
    if exit_code < 0:
        return -exit_code
    return exit_code - 128 if exit_code - 128 in _SIGNALS else None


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
