// A stock Express service. It prints its port, and then each request that it accepts.
const express = require("express");

const app = express();
app.use(express.json());
app.post("/events", (request, response) => {
  console.log(JSON.stringify({ body: request.body, headers: request.headers }));
  response.sendStatus(204);
});
const server = app.listen(0, "127.0.0.1", () => console.log(server.address().port));
