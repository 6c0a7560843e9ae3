#!/usr/bin/env python3
"""A stream handler that posts each message's body to an HTTP service.

    sacctl consume orders --parallel 16 --key order --max-parked 10 \\
        --stream -- examples/http_handler.py http://localhost:8080/events

Only an answer about the message itself parks it. A refused login, a wrong path, a redirect, a rate
limit and a server error would hit every message alike, so they are retried.
"""

import base64
import json
import string
import sys
from urllib.parse import quote

import requests

BAD_MESSAGE = 400, 413, 415, 422
PATIENCE = 30
HEADERS = {
    "content_type": "Content-Type",
    "content_encoding": "Content-Encoding",
    "message_id": "Idempotency-Key",  # A message can come twice.
}


def answer(session, url, record):
    body = record["body"].encode() if "body" in record else base64.b64decode(record["body_base64"])
    properties = record.get("properties", {})
    headers = {"Content-Type": "application/json"}
    for name, header in HEADERS.items():
        if value := properties.get(name, "").strip():
            headers[header] = quote(value, safe=string.punctuation + " ")
    try:
        reply = session.post(url, body, headers=headers, timeout=PATIENCE, allow_redirects=False)
    except requests.RequestException as error:
        return f"retry {type(error).__name__}"  # Its text may hold the URL's password.
    if 200 <= reply.status_code < 300:
        return "ok"
    return f"{'park' if reply.status_code in BAD_MESSAGE else 'retry'} HTTP {reply.status_code}"


if __name__ == "__main__":
    with requests.Session() as session:
        for line in sys.stdin.buffer:
            print(answer(session, sys.argv[1], json.loads(line)), flush=True)
