"""Finds and samples the lines that report a training step, without reading most of them."""
