"""A folder for each vendor. Nothing imports one by name: `npufit.plugins` finds them."""
