"""A folder for each vendor. Nothing imports one by name: `npufit.runtime.plugins` finds them."""
