"""Runs the command, and jobs on the real Slurm, as real accounts other than root."""

import os
import pwd
import subprocess
import sys
import sysconfig
from pathlib import Path

from helpers.support import ROOT

# Accounts that every Debian has.
ANA, BO, SERVICE = "nobody", "games", "daemon"
SOURCES = ("attribution", "rules", "blueprint", "dashboard", "api", "cli")
# The interpreter and the checkout may lie where only root can enter. Each process sees them at a second place.
AS_USER = """
while [ "$1" != -- ]; do mount --bind -o ro "$1" "$2" || exit; shift 2; done
shift; exec setpriv --clear-groups "$@"
"""


class Host:
    def __init__(self, slurm):
        self.slurm, self.folder = slurm, slurm.work
        self.mounts = {Path(sys.base_prefix): "python", Path(sysconfig.get_path("purelib")): "packages", ROOT: "source"}
        for name in self.mounts.values():
            (self.folder / name).mkdir()
        for user in (ANA, BO, SERVICE, "root"):
            self.home(user).mkdir(0o700)
            self.give(self.home(user), user)

    def home(self, user):
        return self.folder / user

    def give(self, path, user):
        os.chown(path, pwd.getpwnam(user).pw_uid, pwd.getpwnam(user).pw_gid)

    def write(self, user, name, text):
        path = self.home(user) / name
        path.touch(0o600)
        path.write_text(text)
        self.give(path, user)
        return path

    def identity(self, user):
        return {"user": user, "group": pwd.getpwnam(user).pw_gid, "extra_groups": []}

    def command(self, user, *arguments):
        account, python = pwd.getpwnam(user), self.folder / "python"
        paths = [self.folder / "packages", *(self.folder / "source" / name for name in SOURCES)]
        variables = {"HOME": self.home(user), "PATH": "/usr/bin:/bin", "SLURM_CONF": self.slurm.configuration}
        variables |= {"PYTHONHOME": python, "LD_LIBRARY_PATH": python / "lib", "PYTHONPATH": ":".join(map(str, paths))}
        for name, file in (("ATTRIBUTION_CONFIG", "attribution.toml"), ("ATTRIBUTION_TOKEN_FILE", "token")):
            if (self.home(user) / file).exists():
                variables[name] = self.home(user) / file
        return [
            *("unshare", "--mount", "sh", "-c", AS_USER, "-"),
            *(path for source, name in self.mounts.items() for path in (source, self.folder / name)),
            *("--", f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}", "env", "-i"),
            *(f"{name}={value}" for name, value in variables.items()),
            python / Path(sys.executable).resolve().relative_to(Path(sys.base_prefix).resolve()),
            *("-c", "from gpu_attribution.cli.main import main; main()", *arguments),
        ]

    def run(self, user, *arguments, code=0):
        done = subprocess.run(self.command(user, *arguments), cwd=self.home(user), capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done.stdout

    def can_read(self, user, path):
        return subprocess.run(["cat", path], capture_output=True, **self.identity(user)).returncode == 0


def run_job(host, user, node, message):
    script = f"""srun python3 -c 'raise RuntimeError("{message}")'"""
    flags = ("-w", node, "-J", f"{user}-model", "-D", host.home(user), "--export=PATH=/usr/bin:/bin")
    return host.slurm.submit(script, *flags, umask=0o077, **host.identity(user))
