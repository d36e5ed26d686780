"""How a result says what it came from. `load` needs these, and not all the results."""

from typing import Literal

# What ran a model: "simulator", "board", "dump", or an engine's own name, which a plug-in may give.
Engine = str
# What was executed: the shipped file on this PC, the compiler's graph, another form of the part.
Ran = Literal["none", "stand-in", "simulator", "binary", "board"]
