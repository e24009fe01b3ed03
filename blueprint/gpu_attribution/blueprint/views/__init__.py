"""What the terminal, the pages and the API show: their reads of the store, and each choice of presentation."""
