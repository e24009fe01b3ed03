"""Works out the zone, year and skew of the times in the evidence. See docs/internals/clocks.md."""
