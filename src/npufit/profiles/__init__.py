"""What a target takes, as TOML, and the code that holds a node against it."""
