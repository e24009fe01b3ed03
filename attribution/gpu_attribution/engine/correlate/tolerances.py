# Clocks of two nodes, and timestamps cut to the second, cannot order events that are closer than this.
CLOCK_SKEW = 1.5
# A fault may be logged a moment after the error that it produced.
REPORTING_DELAY = 5

# A step that was under way when a fault struck may still be logged, and clocks differ.
STEP_IN_FLIGHT = 20
# How far apart two logs may put one moment, if a clock is off or output is held back.
REPORTING_SLACK = 60
