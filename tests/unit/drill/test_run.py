import asyncio
from types import SimpleNamespace

from sacctl.cli import drill as verb
from sacctl.drill import rounds
from sacctl.drill.plan import Setup


def test_a_comparison_names_the_logs_that_it_keeps(monkeypatch, capsys):
    def run(_, setup):
        verdict = "unknown" if setup.mode == "sac" else "ok"
        report = SimpleNamespace(
            mode=setup.mode, verdict=verdict, logs="/kept" if verdict != "ok" else None,
            admitted=3, refused=0, rate=1, lost=0, reordered=0, overlaps=0,
        )  # fmt: skip
        return SimpleNamespace(report=report)

    monkeypatch.setattr(verb, "_run", run)
    assert verb._compare(None, Setup(), as_json=False) == 5
    assert capsys.readouterr().err == "The logs of sac are kept in /kept\n"


def test_a_victim_may_lose_its_queue_while_the_sandbox_is_asked_for_its_nodes(monkeypatch):
    latest = {"q": SimpleNamespace(consumer="a")}

    async def describe(_):
        latest["q"].consumer = "b"
        return SimpleNamespace(nodes=["one", "two"])

    async def leader(*_):
        return "two"

    monkeypatch.setattr(rounds, "order_nodes", describe)
    survey = SimpleNamespace(management=SimpleNamespace(leader=leader))
    testbed = SimpleNamespace(survey=survey, broker=SimpleNamespace(vhost="/"))
    playing = SimpleNamespace(_testbed=testbed, crew=SimpleNamespace(latest=latest))
    victim = SimpleNamespace(name="a", node=2)
    assert asyncio.run(rounds.Rounds._is_with_leader(playing, victim)) is True
