"""Writing a bundle, and running one here."""
