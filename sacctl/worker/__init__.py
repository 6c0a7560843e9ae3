"""`sacctl consume`: carries out what `core.working` decides."""
