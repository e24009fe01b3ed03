"""Patterns for the timestamp of a line. They see the start of the line with every digit as 0."""

from gpu_attribution.engine.text.prefix import PrefixReader

_MONTH = r"(?P<month>Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
# A word in any script, or a number followed by the character for "month". The engine decides which month it is.
_ANY_MONTH = r"(?P<month>[A-Za-z\x80-\xff][^\s\d:,]{1,29}|\d\d?[\x80-\xff]{3})"
_YEAR = r"(?P<year>\d{4})"
_DAY = r"(?P<day>\d\d?)"
_SECONDS = r"(?P<hour>\d\d):(?P<minute>\d\d):(?P<second>\d\d)"
_TIME = _SECONDS + r"(?:[.,](?P<fraction>\d+))?(?: (?P<half>[AP]M)\b)?"
_ISO = rf"{_YEAR}[-/](?P<month>\d\d)[-/](?P<day>\d\d)[T _]{_TIME}(?P<zone>Z\b| ?[+-]\d\d:?\d\d\b| UTC\b)?"
# Labels and levels may come before a line's own time. A date after words such as `error` or `until` is not its time.
_LEAD = r"^(?:(?!rror|xception| at |since|until|xpire|uil[dt]|odified|ill (?:finish|end)|\bETA\b).){0,72}?(?<![\w/=.-])"
# A host and a program must follow, so that no other word is taken for a month.
_AS_IN_SYSLOG = r"(?= (?:\S+ )?\S+: )"


def _time(name: str, stamp: str, hint: bytes, lead: str = _LEAD) -> PrefixReader:
    return PrefixReader(name=name, pattern=f"{lead}(?P<stamp>{stamp})", hint=hint)


# The first reader that matches is used.
TIME_READERS = (
    _time("slurm-notice", _ISO, b"CANCELLED AT ", lead="CANCELLED AT "),
    _time("syslog", rf"{_MONTH} +{_DAY} {_TIME}(?! \d{{4}}\b)", b"00:00:00", lead="^"),
    # The digits after the seconds in PyTorch's C++ logs are not a fraction of that second.
    _time("c10", rf"\[[IWEF](?P<month>\d\d?)(?P<day>\d\d) {_SECONDS}", b"00 00:00:00", lead=r"^.{0,72}?"),
    _time("glog", rf"[IWEF]{_YEAR}?(?P<month>\d\d)(?P<day>\d\d) {_TIME}", b"0000 00:00:00"),
    _time("iso", _ISO, b"00:00:00"),
    _time("fabric-manager", rf"{_MONTH} (?P<day>\d\d) {_YEAR} {_TIME}", b"0000 00:00:00"),
    _time("ctime", rf"{_MONTH} +{_DAY} {_TIME}(?:(?:(?P<zone> UTC)| [A-Z]{{3,4}})? {_YEAR}\b)?", b"0 00:00:00"),
    _time("local-syslog", rf"{_ANY_MONTH} +{_DAY} {_TIME}{_AS_IN_SYSLOG}", b"0 00:00:00", lead="^ ?"),
    _time("local-day-first", rf"{_DAY}\.? +{_ANY_MONTH} +{_TIME}{_AS_IN_SYSLOG}", b" 00:00:00", lead="^ ?"),
    _time(
        "local-dmesg",
        rf"{_ANY_MONTH} +{_DAY} {_TIME} {_YEAR}(?=\])",
        b"00:00:00 0000]",
        lead=r"^[^\[]{0,72}\[[^\s\d]{1,30} +",
    ),
    _time("dotted", rf"(?P<day>\d\d)\.(?P<month>\d\d)\.{_YEAR} {_TIME}", b"00.00.0000 00:00:00"),
    # A system log follows its host's locale, which may put the day or the month first.
    _time(
        "either-first",
        rf"(?P<one>\d\d)/(?P<other>\d\d)/{_YEAR} {_TIME}(?= \S+ (?:kernel|\S+\[\d+\]): )",
        b"00/00/0000 00:00:00",
        lead="^",
    ),
    _time("us", rf"(?P<month>\d\d)[/-](?P<day>\d\d)(?:/(?P<year>\d{{4}}|\d\d))? {_TIME}", b"00 00:00:00"),
    _time("short-year", rf"(?P<year>\d\d)-(?P<month>\d\d)-(?P<day>\d\d) {_TIME}", b"00-00-00 00:00:00"),
    _time("dmesg-relative", rf"{_ANY_MONTH} ?{_DAY} (?P<hour>\d\d):(?P<minute>\d\d)\]", b" 00:00]", lead=r"^\["),
    _time("epoch", r"(?P<epoch>\d{10})\.(?P<fraction>\d+)\b", b"0000000000.0", lead=r"^(?: *\d+: )?\[?"),
)
