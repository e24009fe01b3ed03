"""The order phase: which candidate came first, and which ranks and nodes does it blame?"""
