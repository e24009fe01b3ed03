"""The commands: each parses its options, calls a view or an operation, and prints. `main.COMMANDS` lists them."""
