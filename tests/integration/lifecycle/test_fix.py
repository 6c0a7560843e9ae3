"""`fix`, judged by the policies that the broker itself says are in force."""

import json

import pytest

from tests.integration.harness import eventually

NO_LIMIT = {"delivery-limit": 2**31 - 1}


def theirs(lab, definition, pattern=""):
    lab.api("PUT", "policies", lab.vhost, "theirs", pattern=pattern or ".", definition=definition)


def assert_in_force(lab, **definitions):
    def found():
        queues = lab.queues()
        return {name: queues[name].get("effective_policy_definition") for name in definitions}

    eventually(lambda: found() == definitions)


def test_one_command_lifts_every_limit_and_changes_no_other_queue(lab):
    """S15."""
    own = {"delivery-limit": 5, "max-length": 900, "overflow": "reject-publish"}
    theirs(lab, own)
    for name in "a", "b|c", "accepted":
        lab.theirs("quorum", name)
    lab.theirs("quorum", "ledger", dead_letter_exchange="dlx")
    with lab.channel() as channel:
        channel.queue_declare("b", durable=True, arguments={"x-queue-type": "quorum"})
    only_the_api = lab.user("policymaker") | {"SACCTL_URL": "amqp://127.0.0.1:1"}
    eventually(lambda: all("policy" in each for each in lab.queues().values()))
    words = "fix", "--ignore", "delivery-limit:acc*"
    planned = lab.run(*words, "--dry-run", env=only_the_api).stdout
    assert "stop dead-lettering messages for that reason: ledger\n" in planned
    assert len(lab.api("GET", "policies", lab.vhost)) == 1
    done = lab.json(*words, "--yes", env=only_the_api)["queues"]
    assert [each["name"] for each in done] == ["a", "b|c", "ledger"]
    lifted = own | NO_LIMIT
    assert_in_force(lab, a=lifted, ledger=lifted, accepted=own, b=own, **{"b|c": lifted})
    lab.run("fix", "b", "--yes")
    assert_in_force(lab, b=lifted, accepted=own)
    assert "no finding delivery-limit" in lab.run(*words, "--yes").stdout


def test_two_fixes_of_one_status_add_up(lab):
    """S11."""
    theirs(lab, {"delivery-limit": 5, "message-ttl": 60000, "dead-letter-exchange": "kept"})
    lab.theirs("quorum")
    found = lab.findings()
    lab.fix(found["delivery-limit"])
    lab.fix(found["message-ttl"])
    assert_in_force(lab, q=NO_LIMIT | {"dead-letter-exchange": "kept"})
    assert lab.findings().keys() == {"no-consumer"}


def test_a_copy_that_hides_a_change_is_found_and_renewed(lab):
    """S11."""
    before = {"delivery-limit": 5, "message-ttl": 60000, "dead-letter-exchange": "old"}
    theirs(lab, before)
    lab.theirs("quorum")
    lab.run("fix", "--only", "delivery-limit", "--only", "message-ttl", "--yes")
    theirs(lab, before | {"dead-letter-exchange": "new"})
    checked = lab.run("check", "q", "--ignore", "no-consumer", code=1).stdout
    assert "stale-policy" in checked and "a change to dead-letter-exchange" in checked
    lab.fix(lab.findings()["stale-policy"])
    assert_in_force(lab, q=NO_LIMIT | {"dead-letter-exchange": "new"})
    lab.run("check", "q", "--ignore", "no-consumer")


def test_a_limit_that_no_policy_can_lift_fails_the_command_after_the_others(lab):
    theirs(lab, {"delivery-limit": 5})
    lab.theirs("quorum", "own", delivery_limit=3)
    lab.theirs("quorum")
    done = lab.run("fix", "--yes", "--json", code=1)
    assert [each["fixed"] for each in json.loads(done.stdout)["queues"]] == [[], ["delivery-limit"]]
    assert "own: delivery-limit: sacctl declare own-v2" in done.stderr
    assert_in_force(lab, q=NO_LIMIT)


def test_without_the_tag_even_a_dry_run_refuses_and_prints_another_way(lab):
    theirs(lab, {"delivery-limit": 5})
    lab.theirs("quorum")
    eventually(lambda: "policy" in lab.queues()["q"])
    refusal = lab.run("fix", "--dry-run", env=lab.user("management"), code=3).stderr
    lab.fix({"fix": refusal.splitlines()[-1]})
    assert_in_force(lab, q=NO_LIMIT)


@pytest.mark.parametrize("verb", [("fix", "--yes"), ("check", "--ignore", "no-consumer")])
def test_a_profile_accepts_a_finding_on_the_queues_that_match(lab, verb):
    theirs(lab, {"delivery-limit": 5})
    for name in "q", "retries":
        lab.theirs("quorum", name)
    (lab.folder / "c.toml").write_text('[default]\nignore = ["delivery-limit:retr*"]\n')
    said = lab.run(*verb, "--config", "c.toml", code=None).stdout
    assert "retries" not in said and "more finding" not in said
    assert "q: delivery-limit" in said or "Fixed 1 queue" in said
