"""Gathering evidence about queues, from the management API and over AMQP."""
