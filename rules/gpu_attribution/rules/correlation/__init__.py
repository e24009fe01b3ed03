"""The general rules, by phase. They know no particular scheduler, interconnect or framework."""
