"""Models as applications use them: built in pieces, and verified as a whole."""
