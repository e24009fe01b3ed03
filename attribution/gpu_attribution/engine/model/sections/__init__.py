"""The parts of a diagnosis that stand beside its verdict."""
