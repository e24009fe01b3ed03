"""Spells a PCI address one way, as an Xid line does: 0000:3b:00."""

from collections.abc import Mapping

from gpu_attribution.engine.model.definitions import Signature


def with_address(fields: Mapping[str, str]) -> dict[str, str]:
    if bus_id := fields.get("bus_id"):  # NCCL prints the address as one number
        number = int(bus_id, 16)
        return {**fields, "device": f"{number >> 20:04x}:{number >> 12 & 0xFF:02x}:{number >> 4 & 0xFF:02x}"}
    if device := fields.get("device"):
        return {**fields, "device": device.lower()[-10:]}
    return dict(fields)


def decode_address(signature: Signature, fields: Mapping[str, str]) -> tuple[Signature, Mapping[str, str]]:
    return signature, with_address(fields)
