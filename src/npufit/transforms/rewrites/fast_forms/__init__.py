"""Equal forms of a layer that an NPU may run faster. The compiler's figures choose among them."""

from npufit.transforms.rewrites.fast_forms.gathering import gathered_input
from npufit.transforms.rewrites.fast_forms.groups import merged_groups

FAMILIES = {family.code: family for family in (gathered_input, merged_groups)}
