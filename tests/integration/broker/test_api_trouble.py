"""A management API that is missing, slow, or behind a proxy that meddles."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote
from urllib.request import HTTPError, ProxyHandler, Request, build_opener

import pytest

from tests.integration.harness import no_api

pytestmark = pytest.mark.any_version


class Proxy(ThreadingHTTPServer):
    """`meddle` gets a path, and returns the path to pass on, or an answer of its own."""

    def __init__(self, upstream, meddle):
        def pass_on(path, login):
            request = Request(upstream + path, headers={"Authorization": login})
            try:
                with build_opener(ProxyHandler({})).open(request) as reply:
                    return reply.status, reply.read()
            except HTTPError as error:
                return error.code, error.read()

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                answer = meddle(self.path)
                if isinstance(answer, str):
                    answer = pass_on(answer, self.headers["Authorization"])
                with suppress(OSError):
                    self.send_response_only(answer[0])
                    self.send_header("Location", "https://elsewhere.example/api?secret=1")
                    self.end_headers()
                    self.wfile.write(answer[1])

        super().__init__(("127.0.0.1", 0), Handler)
        self.env = {"SACCTL_API": f"http://127.0.0.1:{self.server_port}"}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def kill(self):
        self.shutdown()
        self.server_close()


def through(lab, meddle):
    return lab.keep(Proxy(lab.sandbox.apis[0], meddle)).env


def holding_up(part, seconds):
    def meddle(path):
        threading.Event().wait(seconds * (part in path))
        return path

    return meddle


def test_a_proxy_that_decodes_slashes_is_named(lab):
    env = through(lab, lambda path: unquote(path).replace("///", "/")) | {"SACCTL_VHOST": "/"}
    lab.run("declare", lab.vhost, env={"SACCTL_VHOST": "/"})
    try:
        assert lab.status(lab.vhost, env={"SACCTL_VHOST": "/"})["unknown"] == []
        for args, code in ([], 3), (["--prometheus"], 3), ([lab.vhost], 0):
            assert "decodes %2F" in lab.run("status", *args, env=env, code=code).stderr
    finally:
        lab.api("DELETE", "queues", "/", lab.vhost)


@pytest.mark.parametrize("where", ["/", "/queues"])
def test_each_answer_has_its_own_cause(lab, where):
    for answer, cause in [
        ((301, b""), "redirects to https://elsewhere.example/api "),
        ((403, b"<html>"), "forbids"),
        ((429, b""), "limits the rate"),
        ((500, b'{"reason": "badmatch"}'), "badmatch"),
        ((502, b"<html>"), "no working node"),
        ((503, b'"draining"'), "no working node"),
    ]:
        env = through(lab, lambda path, answer=answer: answer if where in path else path)
        said = lab.run("status", env=env, code=3).stderr
        assert cause in said and "plugin" not in said


def test_a_slow_list_is_waited_for_and_the_user_says_how_long(lab):
    lab.declare()
    env = through(lab, holding_up(f"/queues/{lab.vhost}?", 8))
    assert [each["name"] for each in lab.json("status", env=env)["queues"]] == ["q"]
    assert "--api-timeout" in lab.run("status", "--api-timeout", "1s", env=env, code=3).stderr


@pytest.mark.parametrize("answer", [(500, b""), (404, b"{}"), (200, b'{"message": "maintenance"}')])
def test_a_queue_that_the_api_cannot_read_hides_no_other(lab, answer):
    for queue in "bad", "good":
        lab.declare(queue=queue)
    env = through(lab, lambda path: answer if "/bad" in path else path)
    bad, good = lab.json("status", env=env)["queues"]
    assert (good["state"], good["unknown"]) == ("no-consumers", [])
    assert bad["state"] == "no-consumers" and "management API" in bad["unknown"][0]
    assert lab.status("bad", env=env)["state"] == "no-consumers"


@pytest.mark.parametrize("may_configure", [".*", r"^sacctl\."])
def test_status_check_and_handover_go_on_with_the_workers(lab, kind, may_configure):
    lab.declare(kind)
    first, second = lab.worker("a"), lab.worker("b")
    lab.load()
    first.handles()
    env = no_api() | lab.user("", may_configure, r"^sacctl\.", ".*")
    status = lab.status(env=env)
    assert (status["active"]["name"], status["evidence"]) == ("a", ["workers"])
    assert "cannot reach" in status["unknown"][0]
    line = lab.run("check", "q", env=env).stdout
    assert line.startswith("SAC OK") and "not known: policies" in line
    assert "b is active" in lab.run("handover", "q", "--yes", env=env).stdout
    second.handles()
    assert "cannot reach" in lab.run("wait", "q", "--drained", env=env, code=3).stderr


def test_a_group_without_the_api(lab):
    lab.declare("classic", "--partitions", 3)
    lab.worker("a")
    (group,) = lab.json("status", "q", env=no_api())["groups"]
    assert [(w["name"], len(w["partitions"])) for w in group["workers"]] == [("a", 3)]
    assert lab.status("q.1", env=no_api())["active"]["name"] == "a"
    lab.run("status", "missing", env=no_api(), code=4)


def test_a_policy_that_cannot_be_read_is_not_taken_for_none(lab):
    lab.policy({"delivery-limit": 2**31 - 1, "overflow": "reject-publish"})
    lab.theirs("quorum", max_length=5)
    lab.send(b"waiting")
    status = lab.status(env=no_api())
    assert [each["code"] for each in status["findings"]] == ["no-consumer"]
    assert "policies" in status["unknown"][0]
