"""Shows the state of NVLink racks, and plans slice sizes and placements on them."""
