"""A limit, a refusal or an alarm that passes is waited out."""

import pytest

from tests.integration.harness import eventually, sh


def goes_on(lab, workers):
    before = sum(len(worker.records) for worker in workers)
    lab.send(b"later")
    eventually(lambda: sum(len(worker.records) for worker in workers) > before)
    assert all(worker.popen.poll() is None for worker in workers)


def test_a_users_channel_limit(lab, kind):
    lab.declare(kind)
    login = lab.user("management", ".*", ".*", ".*")
    workers = [lab.worker(name, "--heartbeat", 2, "--", "true", env=login) for name in "ab"]
    lab.api("PUT", "user-limits", login["SACCTL_USERNAME"], "max-channels", value=1)
    for worker in workers:
        worker.said("maximum allowed", times=2)
    lab.api("DELETE", "user-limits", login["SACCTL_USERNAME"], "max-channels")
    goes_on(lab, workers)
    lab.run("wait", "q", "--standbys", 1)


def test_permissions_that_are_set_anew(lab):
    lab.declare()
    login = lab.user("management", ".*", ".*", ".*")
    worker = lab.worker("a", "--", "true", env=login)
    lab.api("DELETE", "permissions", lab.vhost, login["SACCTL_USERNAME"])
    lab.disconnect("a")
    worker.said("has no access")
    lab.grant(login["SACCTL_USERNAME"], ".*", ".*", ".*")
    goes_on(lab, [worker])


def test_a_queue_that_is_declared_again_as_quorum_is_worked_as_one(lab):
    lab.declare()
    relay = lab.relay()
    worker = lab.worker("a", "--heartbeat", 20, "--", "true", env={"SACCTL_URL": relay.url})
    relay.flowing.clear()  # So that it hears of the deletion when the new queue is there.
    with lab.channel() as channel:
        channel.queue_delete("q")
    lab.declare("quorum")
    relay.flowing.set()
    worker.said("is a quorum queue now")
    goes_on(lab, [worker])


PARKS = "--park-on-exit", 65, *sh("exit 65")


def test_parking_keeps_one_connection(lab, kind):
    lab.declare(kind)
    relay, logins = lab.relay(), []
    relay.on_request = lambda data: logins.extend([data] * (b"sacctl parking" in data))
    lab.run("publish", "q", "--count", 50)
    lab.worker("a", "--count", 50, *PARKS, env={"SACCTL_URL": relay.url}).ends()
    assert len(logins) == 1 and lab.ready("q.parked") == 50


@pytest.mark.long
@pytest.mark.any_version
def test_messages_that_are_parked_under_an_alarm_are_copied_once(lab):
    lab.declare()
    lab.run("publish", "q", "--count", 16, "--keys", 16)
    with lab.alarm():
        worker = lab.worker("a", "--parallel", 16, "--key", "key", "--count", 16, *PARKS)
        worker.said("blocks publishers")
    worker.ends()
    assert lab.ready("q.parked") == 16
