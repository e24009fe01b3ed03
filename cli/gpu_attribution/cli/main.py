"""The entry point: lists the commands, runs one, and turns errors into messages and exit codes."""

import os
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from gpu_attribution.blueprint import BackendError
from gpu_attribution.blueprint.core import safe_output
from gpu_attribution.cli.options import ConfigFile
from gpu_attribution.engine.errors import InputError, RuleError, WrongCall
from gpu_attribution.engine.text.wording import printable

# Each command, with its function in `commands/` and its line in the help. A module is imported only when one of its
# commands runs, so no command pays for another's imports. An entry without a function is a group of commands.
COMMANDS = {
    "diagnose": ("diagnose:diagnose", "Diagnose a job from the files that it left, or by its id."),
    "demo": ("serve:demo", "Serve the dashboard on a month of a fictional fleet."),
    "sweep": ("sweep:sweep", "Diagnose and store the jobs that have ended."),
    "serve": ("serve:serve", "Serve the REST API and the dashboard."),
    "check": ("check:check", "Test each configured backend, and say what to fix."),
    "bundle": ("corrections:bundle", "Save a job's evidence as a case folder."),
    "worker": ("worker:worker", "Diagnose the jobs that the API and the sweep queue."),
    "parked": ("maintenance:parked", "List the jobs that failed every try, and why."),
    "prune": ("maintenance:prune", "Delete old jobs, evidence and diagnoses from the store."),
    "capture-script": ("capture:capture_script", "Print a script that saves the state of a job's nodes."),
    "eval": ("evaluate:evaluate", "Score diagnoses against your own postmortems."),
    "rules": (None, "List, show and check signatures and rules."),
    "rules list": ("rules:list_rules", "List every rule, cause, tag and signature."),
    "rules show": ("rules:show_rule", "Show one rule, cause, tag, signature or Xid."),
    "rules check": ("rules:check_rules", "Check every signature's tags, pattern and examples."),
    "fleet": (None, "Report on the fleet's reliability, suspects and racks."),
    "fleet report": ("reliability:report", "Report interruptions, goodput and node availability."),
    "fleet import": ("reliability:import_outages", "Store node outages from a file."),
    "fleet suspects": ("suspects:suspects", "List the hardware to repair, and the incidents."),
    "fleet repaired": ("suspects:repaired", "Record a repair, so that earlier faults no longer count."),
    "fleet repairs": ("suspects:repairs", "List the repairs that were recorded."),
    "fleet gpu": ("suspects:gpu", "Print one GPU's history, for a return to the vendor."),
    "fleet racks": ("racks:racks", "Show each NVLink domain's free, busy and unavailable nodes."),
    "plan": (None, "Choose a slice size, or a place for a job."),
    "plan slices": ("slices:slices", "Show how many nodes each slice size leaves usable."),
    "plan place": ("racks:place", "Advise where to run a job, and what to preempt."),
    "hook-script": ("hook:hook_script", "Print a Slurm script that requeues jobs after node faults."),
    "hook": ("hook:hook", "Diagnose an ended job, and requeue it if that is advised."),
    "alerts": (None, "List, test and retry alerts."),
    "alerts list": ("alerts:list_alerts", "List the latest alerts, and how their delivery went."),
    "alerts test": ("alerts:send_test", "Send a test alert now."),
    "alerts retry": ("alerts:retry", "Send the waiting alerts now."),
    "unrecognised": ("corrections:unrecognised", "List the recurring lines behind unknown verdicts."),
    "confirm": ("corrections:confirm", "Confirm a stored verdict."),
    "correct": ("corrections:correct", "Correct a stored verdict."),
    "corrections": (None, "List, withdraw and export corrections."),
    "corrections list": ("corrections:list_entries", "List confirmations and corrections, the latest first."),
    "corrections withdraw": ("corrections:withdraw", "Take back a confirmation or a correction."),
    "corrections export": ("corrections:export", "Save confirmed and corrected jobs as cases for `eval`."),
    "token": (None, "Create, list and revoke personal tokens."),
    "token create": ("tokens:create", "Print a new token for a user."),
    "token list": ("tokens:print_tokens", "List tokens, without their secrets."),
    "token revoke": ("tokens:revoke", "Revoke a token, and end its browser sessions."),
}


class _LazyCommand(TyperCommand):
    """A placeholder in the list of commands, which imports the real command when it is chosen."""

    def __init__(self, name: str, target: str, summary: str) -> None:
        super().__init__(name, help=summary)
        self._target = target

    def make_context(self, *arguments: Any, **options: Any) -> Any:
        module, function = self._target.split(":")
        app = typer.Typer(add_completion=False, rich_markup_mode=None)
        app.command(self.name)(getattr(import_module(f"gpu_attribution.cli.commands.{module}"), function))
        return typer.main.get_command(app).make_context(*arguments, **options)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version  # slow to import

        print(version("gpu-attribution"))
        raise typer.Exit


def _global_options(
    config: ConfigFile = None,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find the root cause of a failed distributed GPU job."""


def _build_root() -> TyperGroup:
    app = typer.Typer(callback=_global_options, no_args_is_help=True, rich_markup_mode=None)
    groups = {"": typer.main.get_group(app)}
    for path, (target, summary) in COMMANDS.items():
        parent, _, name = path.rpartition(" ")
        if target:
            groups[parent].add_command(_LazyCommand(name, target, summary))
        else:
            groups[path] = TyperGroup(name=name, help=summary, no_args_is_help=True, rich_markup_mode=None)
            groups[parent].add_command(groups[path])
    return groups[""]


def main() -> None:
    safe_output.guard()
    try:
        try:
            _build_root().main()
        finally:
            sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would repeat the failed write as it exits
        sys.exit(1 if isinstance(error, BrokenPipeError) else f"attribution: {error}")
    except MemoryError:
        sys.exit("attribution: out of memory")
    except KeyboardInterrupt:
        sys.exit(130)
    except (InputError, RuleError, BackendError) as error:
        print(f"attribution: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, WrongCall) else 1)
