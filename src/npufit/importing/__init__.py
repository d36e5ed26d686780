"""From the user's file, in any format, to the model that npufit works on."""
