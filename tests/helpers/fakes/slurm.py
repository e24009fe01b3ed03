"""Stands in for Slurm's commands where no Slurm is installed; the live tests use the real ones.

Run as a program, it answers from the JSON file beside it, and notes each call.
"""

import json
import os
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

FIELDS_OF_22_05 = "JobID JobIDRaw Cluster JobName User UID Account Partition State ExitCode Submit Start End NodeList AllocTRES WorkDir SubmitLine"

# Jobs and their files are dated from this one moment, which may be long before a test runs.
NOW = int(time.time())


class FakeSlurm:
    def __init__(self, folder):
        self.bin, self.work = folder / "bin", folder / "work"
        self.bin.mkdir(parents=True)
        self.work.mkdir()
        for name in ("sacct", "scontrol", "sacctmgr", "sinfo", "squeue"):
            (self.bin / name).write_text(
                f'#!/bin/sh\nexec "{sys.executable}" -SI "{__file__}" "{self.bin}" {name} "$@"\n'
            )
            (self.bin / name).chmod(0o755)
        self.state = {
            "fields": FIELDS_OF_22_05,
            "rows": [],
            "scripts": {},
            "remembered": {},
            "events": [],
            "settings": {},
            "broken": [],
            "topology": "",
            "topoconf": "",
            "nodes": {},
            "queue": [],
        }
        self.save()

    def set(self, **values):
        self.state |= values
        self.save()

    def save(self):
        draft = self.bin / "state.new"
        draft.write_text(json.dumps(self.state))
        draft.replace(self.bin / "state.json")

    def add(self, job, state="FAILED", start=None, end=None, log=None, steps=None, save=True, **fields):
        """A job's attempt and its batch step. Times are seconds or datetimes; it ended ten minutes ago by default."""
        end = _seconds(end) or NOW - 600
        start = _seconds(start) or end - 300
        code = "1:0" if state == "FAILED" else "0:0"
        row = {"JobID": job, "JobIDRaw": job, "Cluster": "lab", "JobName": "train", "User": "u1", "UID": os.getuid()}
        row |= {
            "Account": "ml",
            "Partition": "batch",
            "State": state,
            "ExitCode": code,
            "Submit": start,
            "Start": start,
        }
        row |= {
            "End": "Unknown" if state == "RUNNING" else end,
            "NodeList": "gpu-[1-2]",
            "AllocTRES": "gres/gpu=16,node=2",
        }
        row |= {"WorkDir": str(self.work), "SubmitLine": "sbatch train.sh", **fields}
        self.state["rows"].append(row)
        for name, own in ({"batch": {}} if steps is None else steps).items():
            ids = {"JobID": f"{job}.{name}", "JobIDRaw": f"{row['JobIDRaw']}.{name}", "JobName": name}
            self.state["rows"].append(
                row | ids | {"User": "", "Partition": "", "SubmitLine": "", "NodeList": "gpu-1", **own}
            )
        if log is not None:
            self.write(f"slurm-{job}.out", log, modified=end)
        if save:
            self.save()
        return row

    def write(self, name, lines, modified=None):
        path = self.work / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(lines if isinstance(lines, str) else "".join(f"{line}\n" for line in lines))
        if modified:
            os.utime(path, (_seconds(modified),) * 2)
        return path

    def calls(self, program):
        path = self.bin / "calls"
        calls = map(json.loads, path.read_text().splitlines()) if path.exists() else []
        return [arguments for name, *arguments in calls if name == program]


def _seconds(time):
    return int(time.timestamp()) if isinstance(time, datetime) else time


def _is_asked_for(row, ids):
    name, raw = (str(row[key]).partition(".")[0] for key in ("JobID", "JobIDRaw"))
    return not ids.isdisjoint({name, raw, name.partition("_")[0], name.partition("+")[0]})


def _sacct(state, arguments):
    options = dict(argument.partition("=")[::2] for argument in arguments)
    if "--helpformat" in options or "--version" in options:
        return state["fields"] if "--helpformat" in options else "slurm 22.05.8"
    clusters = options.get("--clusters", "lab").split(",")
    rows = [row for row in state["rows"] if row["Cluster"] in clusters]
    if "--user" in options:
        rows = [row for row in rows if row["User"] in ("", options["--user"])]
    if "--jobs" in options:
        rows = [row for row in rows if _is_asked_for(row, set(options["--jobs"].split(",")))]
    if "--batch-script" in options:
        jobs = dict.fromkeys(row["JobID"] for row in rows if "." not in row["JobID"])
        return "".join(f"Batch Script for {job}\n{'-' * 80}\n{state['scripts'].get(job, 'NONE')}\n" for job in jobs)
    if options.get("--state") == "R":
        rows = [row for row in rows if "." not in row["JobID"] and row["State"] == "RUNNING"]
    elif "--state" in options:
        since, until = (
            datetime.fromisoformat(options[key]).replace(tzinfo=UTC).timestamp() for key in ("--starttime", "--endtime")
        )
        rows = [
            row for row in rows if "." not in row["JobID"] and row["End"] != "Unknown" and since <= row["End"] <= until
        ]
    fields = options["--format"].split(",")
    if unknown := set(fields) - set(state["fields"].split()):
        sys.exit(f'sacct: error: Invalid field requested: "{unknown.pop()}"')
    return "".join("".join(f"{row.get(name, '')}{options['--delimiter']}" for name in fields) + "\n" for row in rows)


def _scontrol(state, arguments):
    if "config" in arguments:
        settings = {"ClusterName": "lab", "MinJobAge": "0 sec", "JobFileAppend": "0", **state["settings"]}
        return "".join(f"{name:<23} = {value}\n" for name, value in settings.items())
    if arguments[-1] in ("topology", "topoconf"):
        return state[arguments[-1]] or sys.exit("scontrol: error: No topology information available")
    asked = arguments[arguments.index("job") + 1 :]
    known = {job: fields for job, fields in state["remembered"].items() if not asked or job in asked}
    if asked and not known:
        sys.exit("slurm_load_jobs error: Invalid job id specified")
    return "".join(
        f"JobId={job} JobName=x\n" + "".join(f"   {name}={value}\n" for name, value in fields.items()) + "\n"
        for job, fields in known.items()
    )


def _sacctmgr(state, arguments):
    if "event" in arguments:
        return "".join("|".join(map(str, event)) + "\n" for event in state["events"])
    if "config" in arguments:
        return f"PrivateData            = {state['settings'].get('PrivateData', 'none')}\n"
    return "lab\nother\n" if "cluster" in arguments else "None\n"


def _sinfo(state, arguments):
    """`nodes` maps each to its state, or to "state|reason"."""
    return "".join(f"{node}|batch|{text if '|' in text else text + '|none'}\n" for node, text in state["nodes"].items())


def _squeue(state, arguments):
    fields = [field.partition(":0") for field in arguments[-1].removeprefix("--Format=").split(",")]
    usual = {"State": "RUNNING", "StartTime": int(time.time()) - 7200, "BatchFlag": 1, "Requeue": 1, "HetJobID": "N/A"}
    rows = (usual | row for row in state["queue"])
    return "".join("".join(f"{row.get(name, '')}{suffix}" for name, _, suffix in fields) + "\n" for row in rows)


if __name__ == "__main__":
    folder, program, *arguments = sys.argv[1:]
    with Path(folder, "calls").open("a") as calls:
        calls.write(json.dumps([program, *arguments]) + "\n")
    known = json.loads(Path(folder, "state.json").read_text())
    if program in known["broken"]:
        sys.exit(f"{program}: error: slurm_persist_conn_open_without_init: failed to open persistent connection")
    assert (os.environ["TZ"], os.environ["SLURM_TIME_FORMAT"]) == ("UTC", "%s")
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    programs = {"sacct": _sacct, "scontrol": _scontrol, "sacctmgr": _sacctmgr, "sinfo": _sinfo, "squeue": _squeue}
    sys.stdout.write(programs[program](known, arguments))
