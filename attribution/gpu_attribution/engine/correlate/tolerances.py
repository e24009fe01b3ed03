# Clocks of two nodes, and timestamps cut to the second, cannot order events that are closer than this.
CLOCK_SKEW = 1.5
# A fault may be logged a moment after the error that it produced.
REPORTING_DELAY = 5
