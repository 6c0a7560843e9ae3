// A consumer in Node, with amqplib, that keeps order.
//
//     sacctl sandbox -- sacctl drill --worker 'node examples/node_consumer.js'
//
// It prefetches one message, and a signal simply ends it, so it never cancels.

const amqp = require("amqplib");

async function main() {
  const connection = await amqp.connect(process.env.SACCTL_URL);
  // A replaced consumer must not go on. Its supervisor starts it again, at the back of the line.
  connection.on("close", () => process.exit(1));
  const channel = await connection.createChannel();
  await channel.prefetch(1);
  await channel.consume(process.env.SACCTL_QUEUE, (message) => {
    if (message === null) process.exit(1);
    console.log(message.content.toString());
    channel.ack(message);
  });
}

main();
