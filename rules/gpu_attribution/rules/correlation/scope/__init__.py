"""The scope phase: is the event this attempt's, on its nodes, GPUs and processes?"""
