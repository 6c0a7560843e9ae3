"""`sacctl exporter`: watches queues all the time, and serves what it last confirmed."""
