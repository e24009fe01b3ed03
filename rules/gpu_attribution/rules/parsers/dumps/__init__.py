"""Reads PyTorch's Flight Recorder dumps, which list the latest collectives of one rank."""
