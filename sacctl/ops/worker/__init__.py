"""The ordered consumer behind `sacctl consume`."""
