"""A throwaway RabbitMQ on this machine: its nodes, and a network between them that can fail."""
