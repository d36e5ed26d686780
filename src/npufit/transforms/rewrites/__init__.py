"""Rules that replace nodes with equal ones, and the driver that tries them."""
