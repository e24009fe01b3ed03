"""Runs the `attribution` command in a fork of a process that has already imported it.

Imports take about a second, which is most of a test that runs the command. A fork is still a process of its own, with
its own arguments, environment, output and exit code.
"""

import gc
import importlib
import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

TIMEOUT_SECONDS = 120


class CommandServer:
    """The tests' end. The server exits when its standard input closes."""

    def __init__(self):
        self.environment = dict(os.environ)
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def can_run(self, environment):
        """Python and the libraries read some variables only at start-up, so a change to those needs a new process."""
        changed = {name for name, _ in self.environment.items() ^ environment.items()}
        return all(name.startswith(("ATTRIBUTION_", "PYTEST_", "PATH", "XDG_", "KUBE")) for name in changed)

    def run(self, arguments, environment, cwd):
        with self._lock, tempfile.TemporaryDirectory() as folder:
            out, err = Path(folder, "out"), Path(folder, "err")
            request = [arguments, dict(environment), os.path.abspath(cwd), str(out), str(err)]  # noqa: PTH100
            print(json.dumps(request), file=self._process.stdin, flush=True)
            code = int(self._process.stdout.readline())
            return code, out.read_bytes().decode(), err.read_bytes().decode()

    def close(self):
        self._process.communicate()


def _import_everything():
    for root in ("engine", "rules", "blueprint", "dashboard", "api", "cli"):
        package = importlib.import_module(f"gpu_attribution.{root}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if ".migrations" not in module.name:
                importlib.import_module(module.name)


def _become_the_command(arguments, environment, cwd, out, err):
    for descriptor, (path, mode) in enumerate([(os.devnull, "rb"), (out, "wb"), (err, "wb")]):
        with Path(path).open(mode) as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    sys.argv = ["attribution", *arguments]
    signal.alarm(TIMEOUT_SECONDS)


def _serve():
    from gpu_attribution.blueprint import diagnose
    from gpu_attribution.cli.main import main

    _import_everything()
    diagnose(
        Path(__file__).parents[2] / "examples" / "nvlink-signal-integrity"
    )  # loads the rules and compiles patterns
    gc.freeze()  # or each fork's garbage collector walks, and so copies, all that was imported
    for request in sys.stdin:
        child = os.fork()
        if child == 0:
            _become_the_command(*json.loads(request))
            main()
            return
        os.write(1, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


if __name__ == "__main__":
    _serve()
