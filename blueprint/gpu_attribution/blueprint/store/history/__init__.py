"""The SQL of the fleet's history: how much each node ran, what failed, what its devices reported, and its repairs."""
