"""Reads what a program's last lines say in its own words: how far it got, what it was about to do, why it gave up."""

import re
from typing import NamedTuple

from gpu_attribution.rules.parsers.prefixes import find_low_level, split_prefix

# "step 20/24", "Epoch [3/10]", "iteration 7 of 50", and a progress bar's "| 120/1000 [" or "12/100 [==>".
# Before a time, such numbers are a date.
_COUNTER = re.compile(
    r"(?i)(?:(?P<epoch>epoch)|step|iter(?:ation)?|batch|update|[|%]|\]\s?\[|(?:^|\[) ?)s?[\s:=\[(#]{0,12}"
    r"(?P<done>\d{1,12})(?: {0,12}/ {0,12}| of )(?P<total>\d{1,12})(?![\d/]|\.\d| \d\d:\d\d)"
)
_MIN_TOTAL_FOR_NO_LIMIT = 10**7
_EPOCH = re.compile(r"(?i)\bepoch(?:\(\w{3,5}\))?[ :=\[]{0,8}(\d{1,9})(?![\d.])")
_BAR = re.compile(r"\d/\d{1,12} \[[\d:]{5,12}<")
_MORE_WORK = re.compile(
    r"(?i)(?:.{0,200}: )?\W{0,80}(?:now |re-?)?(?:start(?:ing)?|begin(?:ning)?|loading|running|initiali[sz]ing"
    r"|building|preparing|training(?= on| for|\W*$)|evaluating|validating|generating|processing|computing"
    r"|launching|waiting)\b"
    r"|(?!.{0,200}[a-z]ed\b).{0,200}[a-z] ?\.\.\.\s*$"
)
# Python prints a warning's source line below it.
_WARNING_SOURCE = re.compile(r"""warnings\.warn|f?["']""")
_GOES_ON = re.compile(r"(?i)^\W{0,8}skip(?:ping|ped)?\b|[,.;] (?:skipping|falling back to|continuing with)\b")
_COMPLAINT = re.compile(
    r"(?i)(?<![\w/.=-])(?:error(?=\W*$|[:!\]]| [a-z])|fatal|fail(?:s|ed|ures?)?|abort(?:ed|ing)|exiting|invalid|illegal"
    r"|cannot|can't|could(?: not|n't)|unable to|missing|must|required|refus(?:ed|ing)|denied|unknown|unsupported"
    r"|unrecogni[sz]ed|no such|not (?:found|exist|set|supported|available|a valid|enough)|does(?: not|n't)|is empty"
    r"|already exists|usage:|please|expected"
    r"|no (?!error)[a-z]+ (?:[a-z]+ )?(?:found|matched|given|specified|available))"
    r"(?![\w/]|[:=] ?(?:0|None|False)\b)"
)
# A driver, a fabric or a C library may be passing on a fault of the machine.
_FROM_THE_SYSTEM = re.compile(
    r"(?i)0x[\da-f]{2}|\.(?:c|cc|cpp|cu|h)\b[:(]|\b(?:cuda|gpus?|hip|rocm|nvml|nvidia|nvlink|nccl|rccl|ucx|ofi|mpi\w*"
    r"|fabric|rdma|verbs|driver|device|hardware|ecc|link|nodes?|timed out|timeout|i/o|signal)\b"
)
# A longer line is a library's explanation, or data.
_MAX_PLAIN_LENGTH = 240
_SENTENCE = re.compile(r"[A-Za-z'\"-]\S*(?: +\S+){2,}")
_MEASUREMENT = re.compile(r"\d\.\d|\d:\d\d|\d%|=")


class Counter(NamedTuple):
    done: int
    total: int
    is_epoch: bool


def counters_in(line: str) -> list[Counter]:
    """The counters of a progress line that state their total, the outermost first."""
    found = (Counter(int(each["done"]), int(each["total"]), bool(each["epoch"])) for each in _COUNTER.finditer(line))
    return [counter for counter in found if counter.done <= counter.total and not _is_no_limit(counter.total)]


def _is_no_limit(total: int) -> bool:
    """A program that counts epochs sets its number of steps to a huge power of ten."""
    return total >= _MIN_TOTAL_FOR_NO_LIMIT and str(total).rstrip("0") == "1"


def epoch_in(line: str) -> int | None:
    """The whole number of the epoch that a line names."""
    match = _EPOCH.search(line)
    return int(match[1]) if match else None


def is_bar(line: str) -> bool:
    """Whether the line is a drawing of tqdm's progress bar."""
    return bool(_BAR.search(line))


def announces_more_work(line: str) -> bool:
    """Whether the line says that the program is about to do something, as "Loading the test set..." does."""
    return bool(_MORE_WORK.match(split_prefix(line)[1]))


def is_own_output(line: str) -> bool:
    """Whether the line is neither a step's nor a part of a library's warning."""
    return not (counters_in(line) or find_low_level(line) == "warning" or _WARNING_SOURCE.match(line))


def says_it_goes_on(line: str) -> bool:
    """Whether the program reports an error as one that it has dealt with."""
    return bool(_GOES_ON.search(line))


def is_complaint(line: str) -> bool:
    """Whether the line says in a program's plain words that something is wrong."""
    return _is_plain(line) and bool(_COMPLAINT.search(line))


def is_statement(line: str) -> bool:
    """Whether the line is a bare sentence, as `sys.exit` prints it, and not a log record or a result."""
    prefix, message = split_prefix(line)
    is_bare = prefix.level is None and not _MEASUREMENT.search(line)
    return is_bare and _is_plain(line) and bool(_SENTENCE.fullmatch(message)) and not announces_more_work(line)


def _is_plain(line: str) -> bool:
    if len(line) > _MAX_PLAIN_LENGTH or line.startswith(("+ ", "  ")):
        return False
    return find_low_level(line) is None and not _FROM_THE_SYSTEM.search(line)
