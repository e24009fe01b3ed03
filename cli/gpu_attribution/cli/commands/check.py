"""`check`."""

from typer import Exit

from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
from gpu_attribution.blueprint.runtime.checks import run_checks
from gpu_attribution.cli import options
from gpu_attribution.cli.render import terminal
from gpu_attribution.cli.settings import read_settings
from gpu_attribution.engine.model.diagnosis import to_json

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "bold red"}
_STATUS_WIDTH = 9


def check(
    as_json: options.AsJson = False, rules: options.RuleFolders = None, config: options.ConfigFile = None
) -> None:
    """Test each configured backend, and say what to fix. Exits 1 if any check failed."""
    results, room = [], terminal.width() - _STATUS_WIDTH
    for result in run_checks(Pipeline(read_settings(config, rules))):
        results.append(result)
        if not as_json:
            rows = terminal.note(f"{result.subject}: {result.summary}", room=room)
            if result.fix:
                rows += terminal.note(f"Fix: {result.fix}", room=room)
            terminal.show(terminal.labelled({result.status: rows}, _STATUS_WIDTH, _COLOURS[result.status]))
    if as_json:
        print(to_json({"checks": results}))
    raise Exit(int(any(result.status == "failed" for result in results)))
