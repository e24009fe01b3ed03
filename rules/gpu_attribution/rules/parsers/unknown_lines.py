"""Patterns that sort the lines which no signature knows, so that the likeliest cause can be shown first."""

from gpu_attribution.rules.parsers.formats import ERROR_LIKE

# A line with one of these, in any case, looks like an error.
ERROR_WORDS = "|".join(
    (
        ERROR_LIKE,
        r"\bfails?\b|crash|corrupt|\bkill\b|segfault|\bfault\b",
        r"core dumped|assert|critical|panick|\boom\b|out of memory",
        r"could not|couldn't|can't|can not|not found|no such",
        r"does not exist|not (?:supported|permitted|allowed|available)",
        r"invalid|illegal|unsupported|unrecogni[sz]ed|unexpected|unavailable|unreachable|mismatch|missing",
        r"exceed|exhausted|insufficient|not enough|too (?:many|large|long)|no space|cancell?ed|terminated|interrupt",
        r"expired|rejected|giving up|gave up|\bstall(?:ed)?\b|\bstuck\b|\blost\b|\bdied\b|\bbroken\b|not responding",
        # NCCL logs its errors as warnings.
        r"no route to|[nr]ccl warn ",
    )
)

# A line with one of these has an error's words, but reports none.
NOT_AN_ERROR = "|".join(
    (
        r"\b(?:INFO|DEBUG)\b|Warning: |^W\d{4} ",
        # The name of a metric or a column.
        r"""['"]\w{0,40}(?:error|fail)\w{0,40}['"][,\]]""",
        # A counter or a setting.
        r"(?i:error|failure|fault|failed)s?\w{0,40}['\"]? {0,40}[:=] {0,40}(?:0|No|N/A|None|False|True),?$",
        r"\b0 (?:errors|failures|failed)\b|\bno errors?\b|\.{8} |^\s{0,40}(?:#|\w{1,40} Errors$)",
    )
)

# Lines that come with many failures, and say nothing about this one.
BOILERPLATE = "|".join(
    (
        # Tracebacks and native stacks.
        r'Traceback \(most recent|File "|frame #|(?:^|: )#\d{1,3} ',
        r"Exception raised from|above exception|\bStack \(most recent",
        r"[Tt]hread 0x[\da-f]|Extension modules: |\.so[.\d]{0,12}\(|\) \[0x[\da-f]{4}|\[Previous line repeated",
        r"Original (?:Traceback|exception:)|Exception ignored in",
        r"[Bb]acktrace|(?:Process|End of error) [Rr]?\w{0,12} ?\*\*\*",
        r"(?:^|[:\])] )  ?warnings\.warn\(|\xe2\x94[\x82\x80]|terminate called |<omitting python frames>",
        # torchrun's summary.
        r"Root Cause \(|Failures:|NO_OTHER_FAILURES|\S FAILED$|elastic/errors",
        r"  (?:time {6}|host {6}|rank {6}|exitcode  |error_file|traceback ): ",
        # Advice that a library adds to every error.
        r"errors might be async|CUDA_LAUNCH_BLOCKING|TORCH_USE_CUDA_DSA|HYDRA_FULL_ERROR|Error executing job with",
        r"Search for `cuda|Last error:$|For simplicity, JAX",
        r"TORCHDYNAMO_VERBOSE|destroy_process_group\(\) was not called",
        # What every rank prints when NCCL is torn down.
        r"Stack trace of the failed collective|First PG on this rank to signal|preparing to dump debug info|NCCL INFO ",
        r"waiting for future Flight recorder|may indicate a possible application crash",
        # Weights & Biases, which one rank runs, and LSF's report.
        r"\bwandb: (?!ERROR)|^Terminated at ",
        # A shell's trace.
        r"^\+{1,3} ",
    )
)
