"""Words that the results share with the runtime, which starts faster without the results."""

from typing import Literal

# What ran a model: "simulator", "board", "dump", or an engine's own name, which a plug-in may give.
Engine = str
# What was executed: the shipped file on this PC, the compiler's graph, another form of the part.
Ran = Literal["none", "stand-in", "simulator", "binary", "board"]
# What an output means.
Task = Literal[
    "classes", "sequence", "detections", "keypoints", "mask", "embedding", "signal", "values"
]
