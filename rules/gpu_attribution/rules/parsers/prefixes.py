"""The parts that may stand before a line's message. Patterns see the line with every digit as 0.

At each position the first part that fits is taken. A part that begins with `^` names the line's rank or node only at
the start of the line. Further in, a later and more general part skips the same text.
"""

import re
from typing import Literal

from gpu_attribution.engine.text.prefix import Prefix, PrefixParser, PrefixPart

_LEVELS = (
    "TRACE|DEBUG|INFO|NOTICE|WARNING|WARN|ERROR|ERR|SEVERE|CRITICAL|CRIT|FATAL|"
    "[Dd]ebug|[Ii]nfo|[Nn]otice|[Ww]arning|[Ww]arn|[Ee]rror|[Cc]ritical|[Ff]atal"
)
_LEVEL = rf"(?P<level>{_LEVELS})"
_HOST = rf"(?P<node>(?!(?:{_LEVELS}) )[A-Za-z0-9][\w.-]*)"
_NUMBERED_HOST = r"[a-z][a-z0-9_-]*\d[a-z]?(?:\.[a-z][a-z0-9.-]*)?|\d+(?:\.\d+){3}"
_FILE_NAME = r"\S*\.(?:py|sh|so|cc?|out|err|log|txt):"
_NOT_A_HOST = rf"(?!mlx|nvidia|python|slurm|cuda|libib|(?i:gpu|ib|eth|rank|step|epoch|md|sha|fp|bf)\d:|{_FILE_NAME})"

_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
# Only where a timestamp ends matters here; timestamps.py reads its value.
_STAMP = (
    r"(?:(?:[A-Z][a-z]{2} )?(?:[A-Z][a-z]{2} [ \d]?\d(?: \d{4})? |\d{1,4}[-/.]\d\d?(?:[-/.]\d{1,4})?(?:[T _]|,\d+ ))?)"
    rf"{_CLOCK}(?: [AP]M)?(?:Z| ?[+-]\d\d:?\d\d| (?!INFO|WARN|ERR)[A-Z]{{2,3}}[TC]\b)?(?: \d{{4}}(?= |\]))?"
)
# The name of a month or a day in any language.
_ANY_MONTH = r"(?:[A-Za-z\x80-\xff][A-Za-z\x80-\xff.]{1,23}|\d\d?[\x80-\xff]{3})"
_SYSLOG_TIME = r"(?:<\d+>)?(?:[A-Z][a-z]{2} [ \d]?\d \d\d:\d\d:\d\d(?:\.\d+)?|[\d-]{10}T[\d:.]+[+-]\d\d:?\d\d)"
# Programs print times in these forms too, so the line is a system log's only if the kernel or a sender's pid follows.
_OTHER_JOURNAL_TIME = (
    r"(?:[\d-]{10}T[\d:.]+Z?|\[ *\d+\.\d+\]|\d{10}\.\d+|(?:[A-Z][a-z]{2} )?[\d-]{10} [\d:.]+(?: [A-Z]+)?"
    rf"| ?(?:{_ANY_MONTH}(?: \d\d?)? [ \d]?\d|\d\d?\.? +{_ANY_MONTH}|\d\d[./]\d\d[./]\d{{4}}) {_CLOCK}(?: [AP]M)?)"
)
_SENDER_WITH_PID = r"(?:kernel|[\w./@()-]+\[\d+\]): "
SYSLOG_PREFIX = (
    rf"(?:{_SYSLOG_TIME}|{_OTHER_JOURNAL_TIME}(?= \S+ {_SENDER_WITH_PID})) +(?:{_HOST} )?"
    r"(?P<writer>[\w./@()-]+\[\d+\](?=: )|[a-z][\w./@-]*): "
)
RFC_5424_PREFIX = r"<\d+>\d \S+ (?P<node>\S+) (?P<writer>\S+) \S+ \S+ (?:-|(?:\[(?:\\.|[^\]\\])*\])+)? ?"
_KERNEL_PREFIX = (
    rf"(?:\[ *\+?\d{{1,9}}\.\d{{6}}\]|\[{_ANY_MONTH} +{_ANY_MONTH} [ \d]\d [\d:]{{8}} \d{{4}}\]|kern *: ?\w+ *: )"
)
# An uptime that someone has shortened. Programs print such numbers too, so the kernel's own words must follow.
_SHORT_UPTIME = r"\[ *(?P<uptime>\d{1,9}\.\d{1,5})\](?= (?:NVRM: |Linux version |audit: |nvidia|mlx\d_core ))"
DMESG_PREFIX = (
    rf"(?:<\d+>)?(?:{_KERNEL_PREFIX}|{_SHORT_UPTIME}"
    r"|\[[A-Z][a-z]{2} ?\d+ \d\d:\d\d\]|[\d-]{10}T[\d:]{8},\d{6}[+-][\d:]+"
    r"|\d+,\d+,(?P<microseconds>\d{1,15}),[-c+][^;]{0,40};)"
)
# `dmesg -x` names the facility, which shows when a process, and not the kernel, wrote the line.
DMESG_FACILITY = r"(?!kern)(?P<writer>[a-z\d]{3,8}) *:(?:emerg|alert|crit|err|warn|notice|info|debug) *: "
# The prefixes of the daemons that keep a log of their own.
SLURM_DAEMON_PREFIX = r"\[\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+)?\] "
NVIDIA_DAEMON_PREFIX = r"\[[A-Z][a-z]{2} \d\d \d{4} [\d:]{8}\] (?=\[[A-Z]+\] \[tid \d+\])"
_SOURCE_FILE = r"[\w./<>+-]{1,200}\.(?:py|cc|cpp|cxx|cuh?|c|hpp|h|go|rs)"

# What the kernel, a syslog daemon or a log shipper puts before another program's line.
_SYSTEM_LOGS = (
    PrefixPart("syslog", SYSLOG_PREFIX, label=True),
    PrefixPart("rfc-5424", RFC_5424_PREFIX, label=True),
    PrefixPart(
        "grep",
        rf"^[\w./-]*[a-z][\w./-]*:(?:\d+:)?(?={_SYSLOG_TIME} \S+ \S+: |{_KERNEL_PREFIX})"
        rf"|^\d+:(?={_SYSLOG_TIME})",
    ),
    PrefixPart("pdsh-kernel-log", rf"^(?P<tag>(?P<node>(?!kern)[\w.-]+): )(?={_KERNEL_PREFIX})", label=True),
    PrefixPart("dmesg-facility", DMESG_FACILITY),
    PrefixPart(
        "dmesg", r"(?:<\d+>)?\[ *(?P<uptime>\d{1,9}\.\d{6})\](?:\[ *[TC]\d+\])?", anywhere=b".000000]", dmesg=True
    ),
    PrefixPart("dmesg-other", DMESG_PREFIX, dmesg=True),
    # Exports from log stores: a JSON record that names its sender, Loki's labels, and a whole line in a CSV field.
    PrefixPart(
        "shipped-record",
        r'(?:[\w.]{1,80}\t)?\{.{0,400}?"(?:ident|program|app_?name|process": ?\{"name)": ?'
        r'"(?P<writer>[^"]{1,80})".{0,400}?"message": ?"',
    ),
    PrefixPart(
        "loki-labels",
        r'\{(?:\w{1,80}="[^"]{0,200}", ){0,20}?(?:syslog_identifier|app_?name)="(?P<writer>[^"]{1,80})"'
        r'[^{}]{0,400}\}|\{(?:\w{1,80}="[^"]{0,200}"(?:, )?){0,20}\}',
    ),
    PrefixPart("csv-fields", rf'^(?:"[^"]{{0,200}}",|[^",\s]{{0,200}},){{1,12}}"(?={_SYSLOG_TIME} \S+ \S+: )'),
    # Any other export of a system log, in which at most a host and a facility come before `kernel:`.
    PrefixPart(
        "kernel",
        r"(?:(?:(?<=[\dZ\]] )[\w.-]+|[A-Za-z_.-]*\d[\w.-]*) )?(?:[<\[]?kern\.\w+[>\]]? )?"
        r"(?P<writer>kernel)(?:\[-?\])?: ",
    ),
)

# What a launcher or a communication library puts before a rank's line.
_LAUNCHERS = (
    PrefixPart("pytorch", r"(?P<tag>\[rank(?P<rank>\d+)\]:)", anywhere=b"[rank0", label=True),
    PrefixPart("mpirun", r"^(?P<tag>\[(?:\d+,)?(?P<rank>\d+)\]<std)\w+>:?", label=True),
    PrefixPart("torchrun-tee", r"(?P<tag>\[(?!rank)[a-z]+\d+\]:)", anywhere=b"0]:", label=True),
    PrefixPart("srun-label", r"^ *(?P<tag>(?P<task>\d{1,7}):)(?= |$)", label=True),
    PrefixPart("rank-in-brackets", r"\[(?:rank|RANK)[ :=]+(?P<rank>\d+)\]:?", label=True),
    PrefixPart("nccl", r"(?<![\w.-])(?P<node>[\w.-]+):(?P<pid>\d+):\d+ \[\d+\] ", anywhere=b"0 [0"),
    PrefixPart("ucx", r"\[(?P<node>[A-Za-z][\w.-]*):(?P<pid>\d{3,}) *(?::\d+)+\]", anywhere=b":0"),
    PrefixPart("slurmstepd", r"slurmstepd-(?P<node>[\w.-]+): ", anywhere=b"slurmstepd-"),
    PrefixPart("pdsh", rf"^{_NOT_A_HOST}(?P<tag>(?P<node>{_NUMBERED_HOST}):)(?= |$)", label=True),
    # With pipeline or data parallelism the name has more parts, and the number after TP is no global rank.
    PrefixPart(
        "vllm",
        r"(?P<tag>\((?:VllmWorker rank=|VllmWorker TP|Worker_TP)(?P<rank>\d+)(?:_EP\d+)? pid=(?P<pid>\d+))\)",
        anywhere=b" pid=0",
        label=True,
    ),
    PrefixPart("ray", r"(?P<tag>\([\w =]*pid=(?P<pid>\d+))[^()]{0,80}\)", label=True),
    PrefixPart("kubectl", r"^(?P<tag>\[pod/[\w./-]+\])", label=True),
    PrefixPart("timestamp", rf"(?:\[{_STAMP}\]|{_STAMP}|\d{{10}}\.\d+):?(?![\w.])", label=True),
    PrefixPart("container-stream", r"std(?:out|err) [FP](?= |$)", label=True),
    PrefixPart(
        "other-label",
        r"(?:\d{1,7}|(?:[Rr]ank|RANK) ?\d+"
        rf"|(?!{_FILE_NAME})(?P<host>(?:[a-z][\w-]*|[A-Z][A-Za-z-]*)\d[\w.-]*"
        r"(?<!Error)(?<!Exception)|\d+(?:\.\d+){3})):(?= |$)"
        r"|\[[\d,]+\]<std\w+>:?|\([\w =.,:<>-]*pid=[\w =.,]+\)|\(raylet[^()]{0,40}\)|[\w.-]+ +\|(?= )(?<=\d \||  \|)",
        label=True,
    ),
)

# What a logging library puts before a message.
_HEADERS = (
    PrefixPart("c10", r"\[(?P<level>[IWEF])(?:\d{3,4} [\d:.]+)? \S+:\d+\]"),
    PrefixPart("glog", r"(?P<level>[IWEF])(?:\d{4,8} [\d:.]+ +\d+)? \S+:\d+\]"),
    PrefixPart("python-logging", r"(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL):[\w.-]+:"),
    PrefixPart("python-warning", rf"(?:{_SOURCE_FILE}:\d+: )?(?:[A-Z]\w*)(?P<level>Warning): "),
    PrefixPart(
        "json-record",
        rf'\{{.{{0,300}}?"(?:level|levelname|severity|lvl)": ?"{_LEVEL}".{{0,300}}?'
        r'"(?:message|msg|text|log|event|error|exception)": ?"'
        r'|\{(?=.*"(?:level|levelname|severity|lvl|time|timestamp|ts)":).{0,300}?"(?:message|msg|log|line)": ?"',
    ),
    PrefixPart("logfmt", rf'(?:\w+=(?>"[^"]*"|\S+) ){{0,8}}?level={_LEVEL} (?:\w+=\S+ ){{0,8}}?(?:msg|err|error)="'),
    # A name before the level is the logger's.
    PrefixPart("level", rf"(?:[\w.]+ [-|] )?(?:{_LEVEL}(?:(?<=[A-Z])\b(?![\w=.-])|(?= *[:|]))[:!]*)"),
    PrefixPart(
        "level-in-brackets", rf"\[(?:[^\[\]]{{0,60}}[ :|])?(?P<level>{_LEVELS}|[IWEF](?= |\]))\b[^\[\]]{{0,100}}\]:?"
    ),
    PrefixPart("tag-with-a-number", r"\[[^\[\]'\"]{0,200}\d[^\[\]'\"]{0,200}\](?:<std\w+>)?:?", label=True),
    PrefixPart("compose-service", r"^(?P<topic>[a-z][a-z_-]{1,60}) \|(?= )"),
    PrefixPart("tag", r"\[(?P<topic>[\w./()@:-]{1,80})\]:?", label=True),
    PrefixPart("source-location", rf"{_SOURCE_FILE}(?::\w+)?:\d+(?:\]|:(?= )|(?= ))(?: \(\w+\))?"),
    PrefixPart("logger", r"[\w.]+:[\w<>]+:\d+ -(?= )|(?<=[-|] )[\w.]+ +[-|](?= )|\([\d ,:-]{19,23}\)"),
    PrefixPart("separator", r"(?<=\S )(?:--?|\||::?|>>)(?= )|(?<=  )\|(?= )"),
    PrefixPart("program-with-pid", r"(?P<program>[\w./-]+\[\d+\]):(?= )", label=True),
    # pdsh labels a line in the same way, with a host's name.
    PrefixPart("program", r"(?P<program>(?P<host>[a-z][a-z._-]*)):(?= |$)", label=True),
    PrefixPart("heading", r"(?P<program>(?!Exception|Fail)[A-Z][a-z]+|NOTE|TODO):(?= |$)"),
)

PREFIX_PARTS = (*_SYSTEM_LOGS, *_LAUNCHERS, *_HEADERS)

# The level of a line is searched for, and not taken from its parsed prefix, because programs invent prefixes that no
# part knows. A warning that was missed there would count as a fatal error.
_LEVEL_SEARCH_LENGTH = 240
_WARNING = re.compile(r"Warning: |(?<![=\w])WARN(?:ING)?\b|(?:^|[\[ ]|\]:)W(?:\d{3,4})? |\[warning\]")
# NCCL and UCX log their errors as warnings.
_LIBRARY_ERROR = re.compile(r"(?:NCCL|UCX|\.(?:cc|cu|h):\d+) +WARN ")
_INFO = re.compile(r"(?<![=\w])(?:INFO|DEBUG)\b")


def find_low_level(line: str) -> Literal["warning", "info"] | None:
    """The level at which a line was logged, if that is below an error's. Debug lines count as info."""
    head = line.partition("Error: ")[0][:_LEVEL_SEARCH_LENGTH]
    if _WARNING.search(head) and not _LIBRARY_ERROR.search(head):
        return "warning"
    return "info" if _INFO.search(head) else None


def split_prefix(line: str) -> tuple[Prefix, str]:
    """A line's prefix and its message. A name that the program itself put first, as in `wandb: `, is message."""
    raw = line.encode(errors="replace")
    prefix = [each for each in PrefixParser(PREFIX_PARTS).partial_prefixes(raw) if not each.program][-1]
    return prefix, raw[prefix.message :].decode(errors="replace")


def split_system_prefix(line: str) -> tuple[Prefix, str]:
    """The prefix that a system log added, and the text that the sender wrote. Any other line is left whole."""
    raw = line.encode(errors="replace")
    prefix = next((each for each in PrefixParser(PREFIX_PARTS).partial_prefixes(raw) if each.is_system_log), Prefix())
    return prefix, raw[prefix.message :].decode(errors="replace")
