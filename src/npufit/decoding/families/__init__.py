"""The kinds of models whose tails npufit makes. Each file recognises some, and sketches theirs."""
