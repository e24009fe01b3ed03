"""Starts the command, and turns errors into messages and exit codes."""

import os
import sys


def main() -> None:
    from gpu_attribution.blueprint import BackendError
    from gpu_attribution.blueprint.core import standard_streams
    from gpu_attribution.engine.errors import InputError, RuleError, WrongCall
    from gpu_attribution.engine.text.wording import printable

    standard_streams.guard()
    try:
        try:
            _run(sys.argv[1:])
        finally:
            sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python tries the failed write again as it exits
        sys.exit(1 if isinstance(error, BrokenPipeError) else f"attribution: {error}")
    except MemoryError:
        sys.exit("attribution: out of memory")
    except KeyboardInterrupt:
        sys.exit(130)
    except (InputError, RuleError, BackendError) as error:
        print(f"attribution: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, WrongCall) else 1)


def _run(arguments: list[str]) -> None:
    """`diagnose PATH... [--json]` goes without Typer, which would take a third of a small job's time."""
    paths = [each for each in arguments[1:] if each != "--json"]
    if arguments[:1] != ["diagnose"] or not paths or any(each.startswith("-") and each != "-" for each in paths):
        from gpu_attribution.cli.commands import app_for

        app_for(arguments)()
        return
    from gpu_attribution.cli import diagnosis_sources, showing

    showing.show(diagnosis_sources.from_files(paths, [], None, None, None, None), "--json" in arguments, explain=False)
    sys.stdout.flush()
    # Nothing is open, and no site's code has run. Taking everything apart would only cost time.
    os._exit(0)
