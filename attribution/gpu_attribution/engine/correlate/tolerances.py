"""How far apart related log lines can be, and how long timeouts and shutdowns take. All values are in seconds."""

# Two nodes' clocks differ, and many timestamps are cut to the second, so closer events cannot be ordered.
CLOCK_SKEW = 1.5
# A fault may be logged this long after the error that it produced.
REPORTING_DELAY = 5
# Two logs may date one moment this far apart, if a clock is off or output is buffered.
REPORTING_SLACK = 60
# A training step that was under way when a fault struck may still be logged this long after it.
STEP_IN_FLIGHT = 20
# No two time zones differ by more than this.
MAX_ZONE_DIFFERENCE = 26 * 3600

# PyTorch's longest default timeout for a collective. It is assumed where a line or a dump does not state one.
COLLECTIVE_TIMEOUT = 1800
# A stall may begin this long after its watchdog started, because the watchdog starts when a collective is enqueued.
STALL_UNCERTAINTY = 120

# A killed job goes on for a while to save its state. Output later than the usual time is read as a new attempt's.
USUAL_SHUTDOWN = 300
# Only progress later than this shows that a job survived a kill or a rank's death.
MAX_SHUTDOWN = 600
