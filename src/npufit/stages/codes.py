"""Findings about a whole model. Profiles have NF1xx, compilers NF2xx and rules NF5xx."""

NEWER_OPSET = "NF001"
NOT_CONVERTIBLE = "NF002"
SYMBOLIC_BATCH = "NF003"
FITTED_DIFFERS = "NF004"
COMPILED_DIFFERS = "NF005"
BLOCKS_STRIP = "NF006"
