"""Passwords that are rotated, and tokens for RabbitMQ's own OAuth 2 plugin."""

import os
import time

import jwt
import pytest

from tests.integration.harness import eventually

KEY = "k" * 32
WITH_OAUTH = f"""
    Key = #{{<<"alg">> => <<"HS256">>, <<"kty">> => <<"MAC">>, <<"value">> => <<"{KEY}">>}},
    Plugin = rabbitmq_auth_backend_oauth2,
    application:set_env(Plugin, resource_server_id, <<"rabbitmq">>),
    application:set_env(Plugin, key_config, [{{signing_keys, #{{<<"k">> => {{map, Key}}}}}}]),
    application:set_env(rabbit, auth_backends,
        [rabbit_auth_backend_internal, rabbit_auth_backend_oauth2]),
    [application:set_env(rabbitmq_management, On, true) || On <- [oauth_enabled, enable_uaa]].
"""

pytestmark = pytest.mark.broker(plugins=["rabbitmq_auth_backend_oauth2"], evaluate=WITH_OAUTH)


def token(expiry, key=KEY):
    scopes = [f"rabbitmq.{right}:*/*" for right in ("configure", "write", "read")]
    claims = {"sub": "service", "aud": ["rabbitmq"], "exp": int(expiry)}
    claims["scope"] = [*scopes, "rabbitmq.tag:management"]
    return jwt.encode(claims, key, "HS256", {"kid": "k"})


def test_a_worker_reads_its_password_again_when_it_reconnects(lab):
    lab.declare()
    login = lab.user("management", ".*", ".*", ".*")
    (lab.folder / "password").write_text(login.pop("SACCTL_PASSWORD"))
    worker = lab.worker("a", env=login | {"SACCTL_PASSWORD_FILE": "password"})
    lab.api("PUT", "users", login["SACCTL_USERNAME"], password="another", tags="management")
    (lab.folder / "password").write_text("another\n")
    lab.disconnect("a")
    worker.wait_for("lost")
    lab.send(b"after")
    eventually(lambda: worker.records)


def test_a_password_from_a_pipe_lasts(lab):
    """A named pipe, since opening that again would wait for another writer."""
    lab.declare()
    login = lab.user("management", ".*", ".*", ".*")
    os.mkfifo(lab.folder / "pipe")
    status = lab.start("status", "--password-file", "pipe", env=login | {"SACCTL_PASSWORD": ""})
    (lab.folder / "pipe").write_text(login["SACCTL_PASSWORD"])
    status.ends()


def test_a_token_serves_amqp_and_the_api(lab):
    env = {"SACCTL_TOKEN": token(time.time() + 600)}
    lab.run("declare", "q", env=env)
    (status,) = lab.json("status", env=env)["queues"]
    assert (status["evidence"], status["unknown"]) == (["live count"], [])
    for bad in token(time.time() - 60), token(time.time() + 600, "x" * 32):
        for verb in ["declare", "q"], ["status"]:
            said = lab.run(*verb, env={"SACCTL_TOKEN": bad}, code=3).stderr
            assert "login of the token" in said and bad not in said


def test_a_worker_outlasts_its_first_token_without_leaving(lab):
    lab.declare("quorum")
    expiry, file = time.time() + 8, lab.folder / "token"
    file.write_text(token(expiry))
    nobody = lab.url.replace("guest:guest@", "nobody:nothing@")
    worker = lab.worker("a", env={"SACCTL_URL": nobody, "SACCTL_TOKEN_FILE": "token"})
    lab.load("q", "--rate", 20)
    worker.handles()
    file.write_text(token(expiry + 600) + "\r\n")
    eventually(lambda: worker.records[-1]["started"] > expiry + 9)
    assert len({record["turn"] for record in worker.records}) == 1
    assert lab.status()["active"]["answers"]
