import socket
from urllib.parse import quote

import pytest

from tests.integration.harness import Sandbox, eventually, free_port

SECRET = "s3cr3t"


@pytest.fixture
def mute_port():
    """It accepts connections, and never says a word."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


def test_each_mistake_has_its_own_short_error(lab, mute_port):
    lab.declare()
    port, closed = lab.sandbox.port, free_port()
    here = f"guest:guest@127.0.0.1:{port}"
    stranger = lab.user("management", password=SECRET)
    lab.api("DELETE", "permissions", lab.vhost, stranger["SACCTL_USERNAME"])
    cases = [
        ("publish", {"SACCTL_PASSWORD": SECRET}, 3, "refused the login"),
        ("status", {"SACCTL_PASSWORD": SECRET}, 3, "refused the login"),
        ("publish", {"SACCTL_VHOST": "nope"}, 3, "no vhost 'nope'"),
        ("status", {"SACCTL_VHOST": "nope"}, 3, "no vhost 'nope'"),
        ("consume", stranger, 3, "no access to the vhost"),
        ("status", stranger, 3, "access"),
        ("declare", lab.user(password=SECRET), 3, "access to queue 'q'"),
        ("publish", lab.user(read=".*", password=SECRET), 3, "access to exchange"),
        ("status", lab.user(password=SECRET), 3, "Not management user"),
        ("consume", {"SACCTL_URL": f"amqp://u:{SECRET}@127.0.0.1:{closed}"}, 3, "refused"),
        ("publish", {"SACCTL_URL": f"amqp://u:{SECRET}@127.0.0.1:{mute_port}"}, 3, "not answer"),
        ("publish", {"SACCTL_URL": f"amqp://u:{SECRET}@127.0.0.1:{port + 10000}"}, 3, "AMQP"),
        ("publish", {"SACCTL_URL": f"amqps://{here}", "SACCTL_API": ""}, 3, "TLS"),
        ("publish", {"SACCTL_URL": f"amqp://u:{SECRET}/x@127.0.0.1"}, 2, "not a valid URL"),
        ("status", {"SACCTL_API": f"http://127.0.0.1:{closed}"}, 3, "rabbitmq_management"),
        ("status", {"SACCTL_API": f"http://127.0.0.1:{mute_port}"}, 3, "does not answer"),
        ("status", {"SACCTL_API": f"http://127.0.0.1:{port}"}, 3, "management API"),
        ("status", {"SACCTL_API": f"{lab.sandbox.apis[0]}/wrong"}, 3, "path prefix"),
    ]
    for verb, env, code, cause in cases:
        queue = [] if verb == "status" else ["q"]
        said = lab.run(verb, *queue, env=env, code=code).stderr
        assert cause in said and SECRET not in said and len(said.splitlines()) <= 4, said
    for env in {"SACCTL_PASSWORD": SECRET}, {"SACCTL_VHOST": "nope"}, stranger:
        assert len(lab.run("status", "q", env=env, code=3).stderr.splitlines()) == 2
    assert "no queue 'missing'" in lab.run("status", "missing", code=4).stderr
    assert SECRET not in lab.run("status", f"amqp://u:{SECRET}@host", code=4).stderr


def test_a_password_of_any_characters(lab):
    password = " p@ss:/?#[]%41, é\"'\\ "
    login = lab.user("management", ".*", ".*", ".*", password=password)
    name = login["SACCTL_USERNAME"]
    (lab.folder / "password").write_text(f"\ufeff{password}\r\n")
    url = f"amqp://{name}:{quote(password, safe='')}@127.0.0.1:{lab.sandbox.port}"
    from_file = {"SACCTL_USERNAME": name, "SACCTL_PASSWORD_FILE": "password"}
    for env in login, from_file, {"SACCTL_URL": url}:
        lab.run("declare", "q", env=env)
        assert lab.status(env=env)["evidence"] == ["live count"]


def test_proxies_and_netrc_are_not_obeyed(lab):
    lab.declare()
    netrc = lab.folder / "netrc"
    netrc.write_text("machine 127.0.0.1 login wrong password wrong\n")
    proxy = f"http://127.0.0.1:{free_port()}"
    env = {"NETRC": str(netrc), "http_proxy": proxy, "ALL_PROXY": proxy, "no_proxy": ""}
    assert lab.status(env=env)["state"] == "no-consumers"


def test_the_next_api_node_and_the_default_api(lab):
    lab.declare()
    dead = f"http://127.0.0.1:{free_port()}"
    assert lab.status("q", "--api", dead, "--api", lab.sandbox.apis[0])["name"] == "q"
    assert lab.status(env={"SACCTL_API": ""})["name"] == "q"


def test_profiles_and_a_rabbitmqadmin_alias(lab):
    lab.declare()
    usual = lab.folder / "sacctl/config.toml"
    usual.parent.mkdir()
    usual.write_text(f'[default]\nurl = "{lab.url}"\n[typo]\nurl = "{lab.url}"\nvhots = "x"\n')
    (lab.folder / "admin.conf").write_text(
        f'[there]\nhostname = "127.0.0.1"\nport = {lab.sandbox.port + 10000}\n'
        f'username = "guest"\npassword = "guest"\nvirtual_host = "{lab.vhost}"\ntable_style = "x"\n'
    )
    env = dict.fromkeys(["SACCTL_URL", "SACCTL_API", "SACCTL_VHOST"], "")
    env["XDG_CONFIG_HOME"] = str(lab.folder)
    for args in (), ("--profile", "default"), ("--config", "admin.conf", "--profile", "there"):
        assert lab.status("q", *args, env=env)["evidence"] == ["live count"]
    for args, cause in [
        (("--profile", "nope"), "no profile 'nope'"),
        (("--profile", "typo"), "unknown key `vhots`"),
        (("--config", "admin.conf"), "no profile 'default'"),
        (("--config", "absent"), "cannot read the config file"),
    ]:
        assert cause in lab.run("status", *args, env=env, code=2).stderr


def test_the_least_permissions_of_each_command(lab):
    """As docs/reference/permissions.md lists them."""
    own = r"^sacctl\."
    lab.run("declare", "q", "--type", "quorum", env=lab.user(configure="^q$"))
    worker = lab.user("management", own, own, f"^q$|{own}")
    lab.worker("a", "--", "sleep", "0.02", env=worker)
    lab.worker("b", "--", "sleep", "0.02", env=worker)
    lab.run("publish", "q", "--count", 3000, env=lab.user(write=r"^amq\.default$"))
    onlooker, operator = lab.user("management"), lab.user("management", own, own, f"^q$|{own}")
    status = lab.status(env=onlooker)
    assert (status["active"]["name"], len(status["standbys"])) == ("a", 1)
    assert status["evidence"] == ["statistics"] and "refused" in status["not_asked"]
    lab.run("check", "q", env=onlooker)
    lab.run("wait", "q", "--standbys", 1, env=onlooker)
    assert lab.status(env=operator)["evidence"] == ["workers"]
    lab.run("handover", "q", "--yes", env=operator)
    assert (
        "administrator"
        in lab.run("handover", "q", "--yes", "--force", env=onlooker, code=3).stderr.lower()
    )
    lab.run("handover", "q", "--yes", "--force", env=lab.user("administrator"))
    drill = "drill", "--fault", "disconnect", "--fault", "handover", "--rounds", 2
    lab.run(*drill, env=lab.user("management", own, rf"{own}|^amq\.default$", own))


def test_the_least_permissions_for_groups_and_parking(lab):
    own, group = r"^sacctl\.", r"^q(\.\d+)?$"
    lab.run("declare", "q", "--partitions", 2, env=lab.user("management", group, group, group))
    lab.run("publish", "q", "--keys", 4, "--count", 4, env=lab.user(write=group))
    parked = r"\.parked$"
    login = lab.user("management", f"{own}|{parked}", rf"{own}|^amq\.default$", f"{own}|{group}")
    parking = "--max-attempts", 1, "--on-failure", "park", "--", "false"
    worker = lab.worker("a", *parking, env=login)
    eventually(lambda: len(worker.records) == 4)
    lab.run("rebalance", "q", env=lab.user("management", own, own, own))


def test_another_brokers_word_is_not_taken(lab):
    lab.declare()
    other = Sandbox()
    try:
        other.api("PUT", "vhosts", lab.vhost)
        other.api("PUT", "permissions", lab.vhost, "guest", configure=".*", write=".*", read=".*")
        other.api("PUT", "queues", lab.vhost, "q", durable=True)
        lab.run("consume", "q", "--url", other.urls[0], code=4)
        lab.worker("a")
        assert "different brokers" in lab.status("q", "--url", other.urls[0])["not_asked"]
        assert (
            "different" in lab.run("wait", "q", "--drained", "--url", other.urls[0], code=3).stderr
        )
    finally:
        other.close()
