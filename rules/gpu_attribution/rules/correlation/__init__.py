"""The general rules, in a module or package for each phase, and the questions that the phases share."""
