"""Which device runs each node, and the parts that this makes."""
