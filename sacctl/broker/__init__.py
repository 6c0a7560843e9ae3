"""AMQP and the management API."""
