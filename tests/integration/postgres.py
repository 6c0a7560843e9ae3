"""A throwaway PostgreSQL, which listens only on a socket in its own folder."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.integration.harness.waiting import eventually


def _programs():
    initdb = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    assert initdb, "PostgreSQL is missing. Run: scripts/install-packages postgresql"
    return Path(initdb).resolve().parent


class Postgres:
    def __init__(self):
        self._programs, self._server = _programs(), None
        # Only its owner can enter pytest's folder, and a socket's path has to be short.
        self._folder = Path(tempfile.mkdtemp(prefix="sacctl-postgres-", dir="/tmp"))
        self._how = {"cwd": self._folder, "env": {}}
        if os.geteuid() == 0:  # It refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self._folder, nobody.pw_uid, nobody.pw_gid)
            self._how |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        self._login = {"host": str(self._folder), "port": "5432", "user": "test"}
        self.env = {f"PG{name.upper()}": value for name, value in self._login.items()}
        self.env["PGDATABASE"] = "postgres"

    def start(self):
        if not (self._folder / "data").exists():
            options = "--username=test", "--auth=trust", "--encoding=UTF8", "--no-sync"
            subprocess.run([self._programs / "initdb", *options, "data"], check=True, **self._how)
        # The tests crash the server and not the machine, so what it has written is safe.
        options = "-D", "data", "-k", self._folder, "--listen_addresses=", "--fsync=off"
        self._server = subprocess.Popen([self._programs / "postgres", *options], **self._how)
        eventually(self._answers)

    def _answers(self):
        assert self._server.poll() is None, "PostgreSQL has ended"
        try:
            return self.rows("SELECT 1")
        except psycopg.OperationalError:
            return False

    def connect(self):
        return psycopg.connect(dbname="postgres", **self._login)

    def rows(self, sql):
        with self.connect() as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def crash(self):
        """It drops every connection, and has to recover from its log."""
        self._server.send_signal(signal.SIGQUIT)
        self._server.wait()

    def kill(self):
        if self._server:
            self.crash()
        shutil.rmtree(self._folder)
