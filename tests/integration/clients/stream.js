// A consumer of the stream protocol, which runs until it is killed:
// stream.js PORT VHOST one|super|stall STREAM GROUP NAME
const rabbit = require("rabbitmq-stream-js-client");
const [port, vhost, role, stream, consumerRef, connectionName] = process.argv.slice(2);

async function main() {
  const node = { hostname: "127.0.0.1", port: Number(port) };
  const login = { username: "guest", password: "guest", vhost };
  const client = await rabbit.connect({ ...node, ...login, connectionName });
  const offset = rabbit.Offset.first();
  const take = () => (role === "stall" ? new Promise(() => {}) : undefined);
  if (role === "super") {
    await client.createSuperStream({ streamName: stream }, undefined, 2);
    await client.declareSuperStreamConsumer({ superStream: stream, consumerRef, offset }, take);
  } else {
    await client.declareConsumer({ stream, consumerRef, offset, singleActive: true }, take);
  }
  console.error("ready");
}

main();
