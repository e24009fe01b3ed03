"""A throwaway PostgreSQL, from Debian's package."""

import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import psycopg

from helpers.servers.processes import free_port, program


class Postgres:
    def __init__(self, folder):
        self.port, self._data = free_port(), folder / "data"
        # It refuses to run as root.
        self._as_owner = {"user": "postgres", "cwd": folder} if os.geteuid() == 0 else {}
        if self._as_owner:
            shutil.chown(folder, "postgres")
        self._run("initdb", "--auth=trust", "--username=tester", "--encoding=UTF8", "--no-sync")
        self.control("start")

    def control(self, action, mode="fast"):
        options = f"-p {self.port} -k {self._data} -c listen_addresses=127.0.0.1 -c fsync=off"
        self._run("pg_ctl", action, "--wait", "-m", mode, "-l", self._data / "log", "-o", options)

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, name):
        return f"postgresql://tester@127.0.0.1:{self.port}/{name}"

    def _run(self, name, *arguments):
        folders = [*map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)), os.environ["PATH"]]
        command = [program(name, os.pathsep.join(folders)), "-D", self._data, *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **self._as_owner)


@contextmanager
def postgres():
    with tempfile.TemporaryDirectory(prefix="pg-", dir="/tmp") as folder:
        server = Postgres(Path(folder))
        try:
            yield server
        finally:
            server.control("stop", "immediate")
