"""The parts of the small job that rules are tried on: ranks 0-15 on gpu-1 to gpu-4, in trouble from 12:00."""

from helpers.support import diagnose, job, kernel, nccl, progress, raised, timeouts, xid

STALL = [progress(), timeouts(range(16))]
KEY_ERROR = [
    progress(),
    raised(5, "KeyError: 'x'"),
    nccl("12:00:04", "gpu-1", "Connection closed by remote peer gpu-2<1>"),
]
RETRIES = "NET/IB: Got completion from peer gpu-2<1> with status=12 opcode=0 len=0 vendor err 129"
ECC = xid(48, "An uncorrectable double bit error")
UNKNOWN = ("unknown", [], [], [])
EXCEPTION = ("app.exception", [], [5], [])
PHYSICAL, PEER = 4, 33


def run(out, *node_lines, **described):
    return diagnose(
        {"job.toml": job(**described), "slurm-77.out": out, "messages": [kernel(*line) for line in node_lines]}
    )


def blames(cause, node, ranks=()):
    return cause, [node], list(ranks), [node]
