"""Patterns for Python's tracebacks, as CPython 3.6 to 3.14 and Rich print them. `TracebackForms` explains each."""

from gpu_attribution.engine.model.tracebacks import TracebackForms

_START = r"Traceback \(most recent call last\)"
# The first frame of a traceback's top, up to the end of its file's name.
_FIRST_FRAME = r'\A(?:(?!File ")[\s\S])*+File "'

_SHUTDOWN = (
    r"\A.*(?:Exception ignored (?:in|on|while)|Error in atexit\._run_exitfuncs)",
    rf'{_FIRST_FRAME}[^"]*", line \d+, in (?:__del__|_run_finalizers|_exitfunc|_exit_function)$',
    rf'{_FIRST_FRAME}[^"]*/resource_tracker\.py"',
)
_HANDLED = (
    r"\A.*(?i:retry|skipping|ignoring|falling back|continuing|recomputing|non-?fatal).*\n.*Traceback \(most",
    r"\A.*(?:Exception in thread|--- Logging error|Exception in ASGI application|plugin configuration error"
    r"|Error in (?:preprocessing prompt|chat completion|applying chat template)|Error processing line \d+ of )",
    rf'{_FIRST_FRAME}[^"]*/(?:threading\.py", line \d+, in _bootstrap|multiprocess(?:ing)?/queues\.py")',
)
_WRAPPED = (
    r"Original Traceback|terminated with the following error|RayTaskError|\bray::",
    rf'{_FIRST_FRAME}[^"]*/multiprocessing/spawn\.py", line \d+, in _wrap',
)
# The program starts these processes, and outlives them.
_HELPER_PROCESSES = r'/(?:multiprocess(?:ing)?/(?:spawn|forkserver)|(?:wandb|compile_worker)/__main__)\.py"'
_UNCAUGHT = (
    # PyTorch's exception hook puts the rank before each line.
    rf"\[rank\d+\]: {_START}",
    # Hydra leaves its own frames out.
    r"\A.*Error executing job with overrides",
    # An installed package that prints a traceback from its own module does so while it is being imported.
    rf'{_FIRST_FRAME}(?![^"]*-packages/(?![^"]*(?:__main__|launch|run)\.py"))[^"]*", line \d+, in <module>',
    rf'{_FIRST_FRAME}[^"]*", line \d+, in _run_module_as_main',
    # The script itself could not be compiled.
    r'\A(?:(?!File "|Traceback )[\s\S])*+File "[^"]*\.py", line \d+$',
    # Rich's first frame.
    rf"{_START} ─.*\n.*:\d+ in (?:<module>|_run_module_as_main)",
)

TRACEBACK_FORMS = TracebackForms(
    start=_START,
    frames=(
        r'File "(?P<file>[^"]{1,400})", line (?P<line>\d{1,9})(?:, in (?P<function>\S{1,200}))?',
        r"│ (?P<file>\S{1,400}):(?P<line>\d{1,9}) in (?P<function>\S{1,200})",
    ),
    decoration=r"[\^~]{2}\s*$|\[Previous line repeated |│|╰─|^\s*$",
    cause_link="The above exception was the direct cause",
    context_link="During handling of the above exception",
    fates=(
        ("shutdown", "|".join(_SHUTDOWN)),
        ("wrapped", "|".join(_WRAPPED)),
        ("caught", _HELPER_PROCESSES),
        ("uncaught", "|".join(_UNCAUGHT)),
        ("handled", "|".join(_HANDLED)),
    ),
)
