"""Tells a report of a fault from a mention of one.

A report is a line in which the thing that would know states the fault: the kernel or a daemon in a system log, an
exception's line, or an emitter's own wording where a message starts. This is an allow-list, because nobody can list the
ways to mention a fault. Only a report blames a node. Any other cause may also rest on an `unclear` line, whose wording
is not known and which is not plainly a quotation.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Literal, NamedTuple

from gpu_attribution.engine.model.definitions import ReportForms, Signature
from gpu_attribution.engine.model.events import Event, Occurrence, Source
from gpu_attribution.engine.model.extraction_rules import ExtractionRules
from gpu_attribution.engine.model.signature_search import search_line
from gpu_attribution.engine.text.patterns import compiled
from gpu_attribution.engine.text.prefix import KERNEL, Prefix, Prefixes, PrefixParser

Form = Literal["report", "unclear", "mention"]

# The tags of the events that are no reports.
MENTION, UNCLEAR = "mention", "unclear"

_SPEAKER_FIELDS = ("node", "rank", "task", "pid", "device")
# The journal and the Loki collector give this name where they know no sender.
_NO_WRITER = "unknown"
_LONGEST_WORD = 24
# What makes a fault's words a question, the subject of a sentence, or a key with a value.
_SENTENCE_AFTER = re.compile(rb"\?| [a-z]{1,20}\b|(?::| =) \w{1,12}$")


# A lead-in is judged by this many bytes, and searched for quotation marks and new messages in that many.
MAX_LEAD_IN_BYTES, _LONGEST_SEARCHED = 600, 2048
_MOST_NEW_MESSAGES = 3
# Two messages begin alike if their lead-ins do, and this much of what follows.
_FIRST_BYTES = 6
_NUMBERS = re.compile(rb"\d+")
_WORD_START = re.compile(rb"\b\w{1,40}$")
# A quotation mark opens after a space or a bracket, and closes before one. An apostrophe in a word does neither.
_QUOTE_MARKS = re.compile(
    rb"""(?P<opens>(?<![^\s(\[{=:,\\])[bfr]?["'`](?=[^\s,)\]}])|\xe2\x80[\x98\x9c])"""
    rb"""|(?:["'`]|\xe2\x80[\x99\x9d])(?!\w)"""
)
_SENTENCE = re.compile(rb"(?<![\w./-])(?:[A-Za-z][a-z]{1,20},? [a-z]{1,20}[ :,]|[a-z]{2,20} $)")


class Message:
    """A line, read on the assumption that its message starts after one prefix."""

    def __init__(self, forms: ReportForms, line: bytes, prefix: Prefix, start: int) -> None:
        self._forms, self._line, self._start = forms, line, start
        self.prefix = prefix
        self.lead_in = line[prefix.message : start]
        self._opens: dict[str, bool] = {}
        self._fits: dict[str, bool] = {}
        self.is_exception = self.opens_with(forms.exception)

    def opens_with(self, pattern: str) -> bool:
        if pattern not in self._opens:
            self._opens[pattern] = bool(compiled(pattern).match(self._line, self.prefix.message))
        return self._opens[pattern]

    def lead_in_is(self, pattern: str) -> bool:
        if pattern not in self._fits:
            fits = len(self.lead_in) <= MAX_LEAD_IN_BYTES and compiled(pattern).fullmatch(self.lead_in)
            self._fits[pattern] = bool(fits) and not self.is_code_or_data
        return self._fits[pattern]

    @cached_property
    def beginning(self) -> bytes:
        """How the message begins, without its numbers and its spacing."""
        lead_in = b" ".join(_NUMBERS.sub(b"0", self.lead_in[: 2 * MAX_LEAD_IN_BYTES]).split())
        words = _NUMBERS.sub(b"0", self._line[self._start : self._start + 4 * _FIRST_BYTES])
        return lead_in + b"|" + words[:_FIRST_BYTES]

    @cached_property
    def is_code_or_data(self) -> bool:
        ends = self.lead_in[:MAX_LEAD_IN_BYTES] + self.lead_in[MAX_LEAD_IN_BYTES:][-MAX_LEAD_IN_BYTES:]
        return bool(compiled(self._forms.code_or_data).search(ends))

    @cached_property
    def is_sentence(self) -> bool:
        """A longer lead-in is other output, which lacked its newline."""
        return len(self.lead_in) <= MAX_LEAD_IN_BYTES and bool(_SENTENCE.search(self.lead_in))

    @cached_property
    def is_about_a_failure(self) -> bool:
        return bool(compiled(self._forms.about_a_failure).match(self.lead_in[:MAX_LEAD_IN_BYTES]))

    @cached_property
    def is_quoted(self) -> bool:
        """Whether the lead-in ends inside quotation marks, other than those that an emitter puts around its error."""
        opened: list[int] = []
        text = self.lead_in[-_LONGEST_SEARCHED:]
        # The fault's first letter follows, so a mark at the very end opens.
        for mark in _QUOTE_MARKS.finditer(text + b"x"):
            if mark["opens"]:
                opened.append(mark.start())
            elif opened:
                opened.pop()
        own = self._forms.before_own_quote
        return not all(compiled(own).search(text[max(0, at - MAX_LEAD_IN_BYTES) : at]) for at in opened)


class LeadIn:
    """Every place before an offset at which the line's message may start."""

    def __init__(self, forms: ReportForms, parser: PrefixParser, line: bytes, offset: int) -> None:
        self._forms, self._parser, self._line = forms, parser, line
        self._start = _start_of_word(line, offset)
        # After each part of the prefix; the last is after all of it.
        self.messages = [Message(forms, line, each, self._start) for each in parser.readings(line, self._start)]
        self.last = self.messages[-1]

    @cached_property
    def in_mid_line(self) -> list[Message]:
        """The messages that begin after a progress bar, or after another rank's unfinished line."""
        return [Message(self._forms, self._line, each, self._start) for each in self._prefixes_in_mid_line()]

    def _prefixes_in_mid_line(self) -> Iterator[Prefix]:
        outer, line, high = self.last.prefix, self._line, self._start
        if outer.message == high:
            return
        low = max(outer.message, high - _LONGEST_SEARCHED)
        marks = compiled(self._forms.before_new_message).finditer(line[low : high + MAX_LEAD_IN_BYTES])
        for mark in [mark for mark in marks if low + mark.end() <= high][-_MOST_NEW_MESSAGES:]:
            at = low + mark.end()
            # A mark at the very start only lengthens the outer prefix, so the program that signed that still speaks.
            program = outer.program if mark.start() == 0 else None
            for prefix in self._parser.readings(line[at : high + MAX_LEAD_IN_BYTES], high - at):
                yield prefix._replace(message=prefix.message + at, program=program or prefix.program)


def _start_of_word(line: bytes, position: int) -> int:
    """A pattern may begin in the middle of a name, such as an error code's."""
    in_a_word = position and line[position - 1 : position + 1].replace(b"_", b"x").isalnum()
    word = _WORD_START.search(line, max(0, position - 41), position) if in_a_word else None
    return word.start() if word and not word[0][:1].isdigit() else position


class Wording(NamedTuple):
    """What a line says of one signature's match, whatever log it is in."""

    # By the text alone.
    form: Form = "report"
    exception: bool = False
    # The sender in a system log's prefix, without its pid.
    writer: str | None = None
    quoted: bool = False
    # Whether it is dated as `dmesg` dates lines, and its lead-in is no sentence.
    like_dmesg: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether it is a report in any log."""
        return self.form == "report" and self.writer is None


class Reports:
    def __init__(self, ruleset: ExtractionRules, prefixes: Prefixes) -> None:
        self._forms, self._causes, self._prefixes = ruleset.report_forms, ruleset.causes, prefixes
        self._lead_in = lru_cache(maxsize=8)(partial(LeadIn, self._forms, prefixes))
        self._examples: dict[str, frozenset[bytes]] = {}

    def form(self, signature: Signature, wording: Wording, source: Source) -> Form:
        """How a line of this log states a signature's fault."""
        if wording.quoted or not self._is_checked(signature):
            return wording.form
        of_the_system, in_system_log = signature.log != "job", source.log_class != "job"
        if wording.writer and signature.writer and (of_the_system or in_system_log):
            return "report" if _is_its_writer(signature, wording.writer) else "mention"
        if wording.writer:
            # The rules decide what a program's exception in a system log has to do with the job.
            trusted = wording.writer == KERNEL if of_the_system else wording.exception and in_system_log
            return "report" if trusted else wording.form
        # With no sender in the line, a log's format may say who wrote all of it.
        writer = KERNEL if source.format == "dmesg" and wording.like_dmesg else source.format
        if in_system_log and (
            _is_its_writer(signature, writer) or (of_the_system and not signature.writer and writer == KERNEL)
        ):
            return "report"
        return wording.form

    def wording(self, signature: Signature, line: bytes, span: tuple[int, int]) -> Wording:
        if signature.role == "noise":
            return Wording(exception=any(each.is_exception for each in self._lead_in(line, len(line)).messages))
        if not self._is_checked(signature):
            return Wording()
        lead_in = self._lead_in(line, span[0])
        last = lead_in.last
        # A pattern may begin inside the system log's prefix, to name the sender itself.
        whole = self._prefixes.prefix(line) if signature.writer and not last.prefix.of_system_log else last.prefix
        writer = _writer_of(whole)
        if last.is_quoted and last.beginning not in self._wordings(signature):
            return Wording("mention", writer=writer, quoted=True)

        messages = lead_in.messages if writer else [*lead_in.messages, *lead_in.in_mid_line]
        strict, rest = self._needs_a_report(signature), line[span[1] : span[1] + _LONGEST_WORD]
        is_report = any(self._is_report(signature, each, rest, strict=strict) for each in reversed(messages))
        return Wording(
            "report" if is_report else "mention" if strict else _lesser_form(signature, last),
            exception=any(each.is_exception and not each.prefix.program for each in messages),
            writer=writer,
            like_dmesg=whole.dmesg and not last.is_sentence,
        )

    def writer_above(self, lines: bytes) -> str | None:
        """The sender of the last of these lines of a system log that names one."""
        return next(
            filter(None, (_writer_of(self._prefixes.prefix(line)) for line in reversed(lines.split(b"\n")))), None
        )

    def _is_checked(self, signature: Signature) -> bool:
        """A site's pattern counts anywhere in a line, unless it blames a node or names its writer."""
        if signature.role not in ("cause", "downstream", "context"):
            return False
        return not signature.from_site or bool(signature.writer) or self._is_node_fault(signature)

    def _is_node_fault(self, signature: Signature) -> bool:
        cause = self._causes.get(signature.cause or "")
        return bool(signature.blames_node or signature.drain or (cause and cause.blames_node))

    def _needs_a_report(self, signature: Signature) -> bool:
        return signature.log != "job" or self._is_node_fault(signature)

    def _is_report(self, signature: Signature, message: Message, rest: bytes, *, strict: bool) -> bool:
        """Whether this message states the fault. `rest` follows the match."""
        prefix, forms = message.prefix, self._forms
        # A program that signs a line is passing on what it was told, unless it logs an error or is the emitter.
        signer = prefix.program or (_writer_of(prefix) if strict and signature.log == "job" else None)
        if signer and prefix.level != "error" and not _is_its_writer(signature, signer):
            return False
        if message.is_exception:
            return not (strict and message.opens_with(forms.from_a_server))
        if strict and prefix.level == "info":
            return False
        if message.opens_with(forms.job_opener if signature.log == "job" else forms.kernel_opener):
            return True
        if not message.lead_in:
            return not strict or self._stands_alone(signature, message, rest)
        known = (signature.lead_in, forms.failed_call, None if strict else forms.names_only)
        return any(map(message.lead_in_is, filter(None, known))) or message.beginning in self._wordings(signature)

    def _stands_alone(self, signature: Signature, message: Message, rest: bytes) -> bool:
        """Whether a fault's words at the start of a message are all of it, and not the subject of a sentence."""
        if message.prefix.topic and not message.prefix.level and message.beginning not in self._wordings(signature):
            return False
        goes_on = _SENTENCE_AFTER.match(rest)
        return not goes_on or b"\n" + goes_on[0] in self._wordings(signature)

    def _wordings(self, signature: Signature) -> frozenset[bytes]:
        """How the message begins in each of a signature's examples; and, after a newline, the word after the match."""
        if signature.id not in self._examples:
            found = set()
            for line in (line for example in signature.matches for line in example.encode().split(b"\n")):
                if match := search_line(signature, line):
                    found |= {each.beginning for each in self._lead_in(line, match.start()).messages}
                    if goes_on := _SENTENCE_AFTER.match(line, match.end()):
                        found.add(b"\n" + goes_on[0])
            self._examples[signature.id] = frozenset(found)
        return self._examples[signature.id]


def is_continuation(line: bytes, source: Source) -> bool:
    """`journalctl` indents the further lines of a message, and gives them no prefix."""
    return source.format in ("syslog", "journal") and line.startswith((b"    ", b"\t"))


def as_mention(signature: Signature, fields: Mapping[str, str]) -> tuple[Signature, dict[str, str]]:
    """The signature and fields of an event that can be no more than a lead."""
    nowhere = Occurrence(0, b"")
    fault = Event(signature, Source(name="", log=""), nowhere, nowhere, fields).summary
    return _mention_of(signature), {name: fields[name] for name in _SPEAKER_FIELDS if name in fields} | {"fault": fault}


@lru_cache(maxsize=1024)
def as_unclear(signature: Signature) -> Signature:
    return replace(signature, tags=(*signature.tags, UNCLEAR))


@lru_cache(maxsize=1024)
def _mention_of(signature: Signature) -> Signature:
    return Signature(
        id=f"{signature.id}-mentioned",
        pattern=signature.pattern,
        role="context",
        summary="only mentioned: {fault}",
        tags=(MENTION,),
        mentioned=signature,
    )


def _writer_of(prefix: Prefix) -> str | None:
    """A process that writes to the kernel's log, or calls itself the kernel, has a pid; the kernel has none."""
    writer = prefix.writer
    if prefix.of_kernel and (prefix.program or "").endswith("]"):
        writer = prefix.program
    if not writer:
        return None
    path, _, pid = writer.removesuffix("]").partition("[")
    name = path.rpartition("/")[2]
    return None if name == _NO_WRITER else writer if name == KERNEL and pid.strip("0") else name


def _is_its_writer(signature: Signature, writer: str) -> bool:
    return signature.writer is not None and bool(compiled(signature.writer).fullmatch(writer.encode()))


def _lesser_form(signature: Signature, message: Message) -> Form:
    """The form of a line that is not worded as a report, where its signature blames no node."""
    if message.is_code_or_data:
        return "mention"
    if signature.role != "cause":
        return "report"
    level = message.prefix.level
    if message.is_sentence and (level == "info" or not (level == "error" or message.is_about_a_failure)):
        return "mention"
    return "unclear"
