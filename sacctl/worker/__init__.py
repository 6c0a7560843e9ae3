"""`sacctl consume`: carries out what the state machine in `logic` decides."""
