"""One operation per module. Each returns values and never prints."""
