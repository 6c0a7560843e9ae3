from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sacctl.base.errors import BadUsage
from sacctl.broker.management import is_member
from sacctl.host.config import parse_profile
from sacctl.rabbit.endpoints import Choices, Login, resolve


def broker(url=None, profile=None, **given):
    return resolve(Choices(url=url and (url,), **given), profile or Choices())


def test_the_defaults():
    default = broker()
    assert default.nodes[0].amqp_url(default.vhost) == "amqp://guest:guest@localhost:5672/%2F"
    assert default.apis[0].api_url == "http://localhost:15672/api"


def test_a_cluster_over_tls_and_ipv6():
    cluster = broker("amqps://u:a,b@[::1]/v, amqps://two:5000")
    assert [api.api_url for api in cluster.apis] == [
        "https://[::1]:15671/api",
        "https://two:15000/api",
    ]
    assert {node.login for node in cluster.nodes + cluster.apis} == {Login("u", "a,b")}
    assert cluster.vhost == "v"


@given(st.text(min_size=1), st.text(min_size=2, max_size=50).filter(lambda vhost: vhost != ".."))
def test_any_password_and_vhost_survive_the_url(password, vhost):
    found = broker(f"amqp://u:{quote(password, safe='')}@h/{quote(vhost, safe='')}")
    assert (found.nodes[0].login.password(), found.vhost) == (password, vhost)


@given(st.text("/:@#?[]%,;= a9", max_size=6), st.text("/:@#?[]%,;= a9", max_size=6))
def test_no_error_or_repr_shows_any_of_a_password(before, after):
    try:
        shown = repr(broker(f"amqp://u:{before}SECRET{after}@h"))
    except BadUsage as error:
        shown = str([error.cause, error.advice])
    assert "secret" not in shown.lower()


def test_a_missing_password_is_not_guest():
    with pytest.raises(BadUsage, match="no password"):
        broker("amqp://someone@h")


def test_a_variable_beats_the_url_which_beats_the_file():
    profile = Choices(url=("amqp://file/f",), username="file", password="file", vhost="file")
    assert broker("amqp://u:p@h/v", profile).nodes[0].login == Login("u", "p")
    assert broker("amqp://u:p@h/v", profile).vhost == "v"
    assert broker("amqp://u:p@h", profile, password="var").nodes[0].login == Login("u", "var")
    assert broker("amqp://h", profile).nodes[0].login == Login("file", "file")


def test_tls_credentials_never_go_over_plain_http():
    for api in "http://h", "http://u@h":
        with pytest.raises(BadUsage, match="plain HTTP"):
            broker("amqps://u:p@h", api=(api,))
    assert broker("amqps://u:p@h", api=("http://m:n@h",)).apis[0].login == Login("m", "n")


@pytest.mark.parametrize(
    ("alias", "node", "api"),
    [
        (
            {"username": "u", "password": "p", "table_style": "modern"},
            "amqp://u:p@localhost:5672/%2F",
            "http://localhost:15672/api",
        ),
        ({"hostname": "h"}, "amqp://guest:guest@h:5672/%2F", "http://h:15672/api"),
        (
            {"tls": True, "vhost": "v"},
            "amqps://guest:guest@localhost:5671/v",
            "https://localhost:15671/api",
        ),
        (
            {"base_uri": "https://h:443/mq", "x": 1},
            "amqps://guest:guest@h:5671/%2F",
            "https://h:443/mq/api",
        ),
        (
            {"port": 25000, "path_prefix": "/a/api"},
            "amqp://guest:guest@localhost:15000/%2F",
            "http://localhost:25000/a/api",
        ),
    ],
)
def test_a_rabbitmqadmin_alias(alias, node, api):
    found = resolve(Choices(), parse_profile(alias, may_be_alias=True).choices())
    assert (found.nodes[0].amqp_url(found.vhost), found.apis[0].api_url) == (node, api)


@pytest.mark.parametrize(
    "table", [{"hostname": "h"}, {"url": 5}, {"uri": "x"}, {"api": "http://h"}]
)
def test_our_own_file_is_strict(table):
    with pytest.raises(ValueError):
        parse_profile(table, may_be_alias=False)


@pytest.mark.parametrize(
    "url",
    [
        "amqp://u:p@h1,h2:5673/v",
        "amqp://u:p@h1:5672;h2:5673/v?heartbeat=7",
        "amqp://u:p@h1/v;amqp://h2:5673",
        "amqp://u:p@h1/v?connection_timeout=5000&channel_max=9, amqp://h2:5673/v",
    ],
)
def test_a_list_of_nodes_as_other_clients_write_it(url):
    found = broker(url)
    assert [node.amqp_url(found.vhost) for node in found.nodes] == [
        "amqp://u:p@h1:5672/v",
        "amqp://u:p@h2:5673/v",
    ]


@pytest.mark.parametrize("query", ["verify=verify_none", "heartbeat=soon", "password=x"])
def test_a_parameter_that_cannot_be_followed_is_named(query):
    with pytest.raises(BadUsage, match=query.partition("=")[0]):
        broker(f"amqps://h?{query}")


def test_a_token_and_a_password_replace_each_other_by_their_source():
    assert broker("amqp://h", Choices(password="file"), token="t").apis[0].login.is_token
    assert not broker("amqp://u:p@h", Choices(token="file")).apis[0].login.is_token
    with pytest.raises(BadUsage, match="both"):
        broker("amqp://h", token="t", password="p")


@pytest.mark.parametrize(
    ("amqp", "api", "hosts", "same"),
    [
        ("mq2.prod.example", "mq1.prod.example", ["mq1", "mq2"], True),
        ("mq2.prod.example", "mq1.prod.example", ["mq1.prod", "mq2.prod"], True),
        ("mq2.test.example", "mq1.prod.example", ["mq1", "mq2"], None),
        ("ip-10-0-0-2", "ip-10-0-0-1", ["10.0.0.1", "10.0.0.2"], None),
        ("mq2", "mq1", [], None),
        ("mq2", "mq1", ["mq1"], False),
    ],
)
def test_nodes_with_default_cluster_names(amqp, api, hosts, same):
    nodes = [f"rabbit@{host}" for host in hosts]
    assert is_member(f"rabbit@{amqp}", f"rabbit@{api}", nodes) is same


@pytest.mark.parametrize("page", ["/#/queues", "#/", "/index.html#/queues/%2F/a%40b", "/#/?a=b,c"])
def test_a_page_of_the_management_ui_stands_for_its_api(page):
    assert broker(api=(f"http://h:15672/mq{page}",)).apis[0].api_url == "http://h:15672/mq/api"


def test_a_password_that_looks_like_such_a_page_is_still_refused():
    with pytest.raises(BadUsage):
        broker(api=("http://user:123#/word@h:15672",))


def test_the_query_of_every_nodes_url_counts():
    """C11."""
    assert broker("amqp://h1,amqp://h2?heartbeat=7").heartbeat == 7
    for urls in "amqp://h1?heartbeat=5,amqp://h2?heartbeat=7", "amqp://h?heartbeat=5&heartbeat=7":
        with pytest.raises(BadUsage, match="heartbeat twice"):
            broker(urls)
