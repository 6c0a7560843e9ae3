"""Fault injection against real workers."""
