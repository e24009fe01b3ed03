"""What the tests of several emitters put their lines into."""

from helpers.support import DAY, cancelled, diagnose, job, kernel, progress, raised, ruleset, timeouts, verdict

BUG = raised(None, "KeyError: 'tokens'")
STALL = timeouts(range(16))
SURVIVABLE = [each for each in ruleset().signatures if each.cause and (each.log, each.weight) == ("node", "weak")]


def kernel_log(lines):
    return [kernel("12:00:01", "gpu-3", line) for line in lines]


def under_a_stall(lines):
    """The cause, and the nodes blamed and drained, when gpu-3's kernel logged these as every rank stalled."""
    found = diagnose({"job.toml": job(), "slurm-77.out": [progress(), STALL], "gpu-3/syslog": kernel_log(lines)})
    return found.cause, *verdict(found)[1::2]


def just_before(text, exception):
    """The verdict when gpu-3's kernel logged this five seconds before one of its ranks raised."""
    log = [progress("12:05"), f"[{DAY} 12:10:50] loading", raised(9, exception), f"[{DAY} 12:10:51] exiting"]
    syslog = [kernel("12:10:45", "gpu-3", line) for line in text.splitlines()]
    return verdict(diagnose({"job.toml": job(), "slurm-77.out": log, "gpu-3/syslog": syslog}))


def assert_hides_nothing(lines):
    failed = diagnose({"job.log": [lines, raised(2, "RuntimeError: shapes cannot be multiplied")]})
    assert verdict(failed) == ("app.exception", [], [2], [])
    timed_out = diagnose({"job.log": [lines, cancelled("12:11:00", "TIME LIMIT")]})
    assert verdict(timed_out) == ("scheduler.time_limit", [], [], [])
