"""Formats times, sizes and bandwidths for the sentences on a job's speed."""

from gpu_attribution.engine.text.wording import plural


def format_seconds(number: float) -> str:
    return f"{number:,.0f} s" if number >= 100 else f"{number:.3g} s"


def format_bandwidth(gigabytes_per_second: float) -> str:
    return f"{gigabytes_per_second:,.0f} GB/s" if gigabytes_per_second >= 100 else f"{gigabytes_per_second:.3g} GB/s"


def _format_size(count: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >= 0.999 * 2**power:
            return f"{count / 2**power:.4g} {unit}"
    return f"{count} B"


def describe_test(collective: str | None, ranks: int | None, message_bytes: int) -> str:
    gpus = f" on {plural(ranks, 'GPU')}" if ranks else ""
    return f"{collective or 'nccl-tests'} at {_format_size(message_bytes)}{gpus}"
