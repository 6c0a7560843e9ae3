"""Drives the installed command against a sandbox, as a user would."""

from tests.integration.harness.accounts import Accounts
from tests.integration.harness.commands import (
    BIN,
    ROOT,
    SACCTL,
    Process,
    clean_environment,
    run,
    sh,
    stream,
)
from tests.integration.harness.killers import Killer, StepKiller
from tests.integration.harness.lab import SAC, Lab, unique
from tests.integration.harness.network import Relay, free_port, no_api
from tests.integration.harness.plain import Plain
from tests.integration.harness.sandbox import Sandbox, installed_version, parse_version
from tests.integration.harness.waiting import eventually, is_gone, lines_of
from tests.integration.harness.worker import Worker

__all__ = [
    "BIN",
    "ROOT",
    "SAC",
    "SACCTL",
    "Accounts",
    "Killer",
    "Lab",
    "Plain",
    "Process",
    "Relay",
    "Sandbox",
    "StepKiller",
    "Worker",
    "clean_environment",
    "eventually",
    "free_port",
    "installed_version",
    "is_gone",
    "lines_of",
    "no_api",
    "parse_version",
    "run",
    "sh",
    "stream",
    "unique",
]
