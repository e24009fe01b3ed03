"""Decoders refine a signature by what its line holds: a code, an error word, an address."""

from gpu_attribution.engine.model.definitions import Decoder
from gpu_attribution.rules.parsers.decoders.exits import decode_exit
from gpu_attribution.rules.parsers.decoders.gauges import decode_gpu_labels, decode_xid_gauge
from gpu_attribution.rules.parsers.decoders.pci import decode_address
from gpu_attribution.rules.parsers.decoders.sxid import decode_sxid
from gpu_attribution.rules.parsers.decoders.xid import decode_xid

DECODERS: dict[str, Decoder] = {
    "exit": decode_exit,
    "gpu-labels": decode_gpu_labels,
    "pci-address": decode_address,
    "sxid": decode_sxid,
    "xid": decode_xid,
    "xid-gauge": decode_xid_gauge,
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
