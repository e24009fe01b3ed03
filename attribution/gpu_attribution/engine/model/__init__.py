"""The data that the engine takes in, passes between its steps, and gives out."""
