"""RabbitMQ as the bus, through aio-pika."""
