const { setTimeout: sleep } = require("node:timers/promises");
const amqp = require("amqplib");

async function main() {
  const queue = process.env.SACCTL_QUEUE;
  const connection = await amqp.connect(process.env.SACCTL_URL);
  const channel = await connection.createChannel();
  await channel.assertQueue(queue, { arguments: { "x-single-active-consumer": true } });
  await channel.consume(queue, async (message) => {
    await sleep(JSON.parse(message.content).seq % 10 === 0 ? 30 : 1);
    console.log(message.content.toString());
    channel.ack(message);
  });
}

main();
