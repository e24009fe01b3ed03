"""Runs the `attribution` command."""

import atexit
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from helpers.command_server import TIMEOUT_SECONDS, CommandServer

PROGRAM = shutil.which("attribution", path=Path(sys.executable).parent)

# conftest.py sets this for the tests marked `live` or `new_process`, which start the installed program as a user does.
start_new_process = False


@cache
def _server():
    server = CommandServer()
    atexit.register(server.close)
    return server


def attribution(*arguments, stdin=None, env=None, cwd="."):
    """The exit code, standard output and standard error."""
    arguments, env = list(map(str, arguments)), env or os.environ
    if not start_new_process and stdin is None and _server().can_run(env):
        return _server().run(arguments, env, cwd)
    result = subprocess.run(
        [PROGRAM, *arguments], input=stdin or b"", capture_output=True, timeout=TIMEOUT_SECONDS, env=env, cwd=cwd
    )
    return result.returncode, result.stdout.decode(), result.stderr.decode()
