"""One file a rule family. A rule knows no vendor."""
