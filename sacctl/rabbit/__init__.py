"""Facts about RabbitMQ, and the formats that sacctl keeps in it. There is no I/O here."""
