// An AMQP 1.0 client, which runs until it is killed:
// amqp10.js PORT VHOST send|receive|release|hang QUEUE
const [port, vhost, role, queue] = process.argv.slice(2);
const connection = require("rhea").connect({
  host: "127.0.0.1",
  port: Number(port),
  hostname: `vhost:${vhost}`,
  username: "guest",
  password: "guest",
});
if (role === "send") {
  const sender = connection.open_sender(`/queues/${queue}`);
  const message = {
    body: "by name",
    message_id: 7,
    group_id: "account-1",
    application_properties: { version: 3 },
  };
  sender.once("sendable", () => setInterval(() => sender.send(message), 200));
  sender.once("accepted", () => console.error("ready"));
} else {
  const receiver = connection.open_receiver({
    source: `/queues/${queue}`,
    autoaccept: role === "receive",
  });
  receiver.once("receiver_open", () => console.error("ready"));
  if (role === "release") {
    receiver.on("message", ({ delivery }) => setTimeout(() => delivery.release(), 200));
  }
}
