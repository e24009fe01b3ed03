"""What to do about a diagnosis: the commands that drain a node, and the steps that repair it."""
