"""Tells a report of a fault from a mention of one. See docs/internals/reports.md.

A report is a line in which the thing that would know states the fault: the kernel or a daemon in a system log, an
exception's line, or an emitter's own wording where a message starts. This is an allow-list, because nobody can list the
ways to mention a fault. Only a report blames a node. Any other cause may also rest on an `unclear` line, whose wording
is not known and which is not plainly a quotation.

The decision rests mostly on the *lead-in*, the text between the line's prefix and the signature's match:

    prefix     lead-in                      match
    [rank3]:   RuntimeError: CUDA error:    uncorrectable ECC error encountered    (a report)
    wandb:     Run notes: retry after       GPU is lost                            (a mention)
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Literal, NamedTuple

from gpu_attribution.engine.model.definitions import ReportForms, Signature
from gpu_attribution.engine.model.events import Event, Occurrence, Source
from gpu_attribution.engine.model.inputs import ExtractionRules
from gpu_attribution.engine.model.signature_search import search_line
from gpu_attribution.engine.text.patterns import compiled
from gpu_attribution.engine.text.prefix import KERNEL, Prefix, Prefixes, PrefixParser

Form = Literal["report", "unclear", "mention"]

# The tags of events that are not reports.
MENTION, UNCLEAR = "mention", "unclear"
# A lead-in is judged by this many bytes.
MAX_LEAD_IN_BYTES = 600

# This much of a lead-in is searched for quotation marks, and for the starts of new messages.
_MAX_SEARCHED_BYTES = 2048
_MAX_NEW_MESSAGES = 3
# Two messages begin alike if their lead-ins agree, and this many bytes of their matches.
_COMPARED_MATCH_BYTES = 6
_MAX_BYTES_AFTER_MATCH = 24
_ORIGIN_FIELDS = ("node", "rank", "task", "pid", "device")
# The journal and the Loki collector give this name where they know no sender.
_NO_WRITER = "unknown"

_NUMBERS = re.compile(rb"\d+")
_WORD_START = re.compile(rb"\b\w{1,40}$")
# A quotation mark opens after a space or a bracket, and closes before one. An apostrophe in a word does neither.
_QUOTE_MARKS = re.compile(
    rb"""(?P<opens>(?<![^\s(\[{=:,\\])[bfr]?["'`](?=[^\s,)\]}])|\xe2\x80[\x98\x9c])"""
    rb"""|(?:["'`]|\xe2\x80[\x99\x9d])(?!\w)"""
)
_SENTENCE = re.compile(rb"(?<![\w./-])(?:[A-Za-z][a-z]{1,20},? [a-z]{1,20}[ :,]|[a-z]{2,20} $)")
# After a match, this makes the fault's words a question, the subject of a sentence, or a key with a value.
_SENTENCE_AFTER = re.compile(rb"\?| [a-z]{1,20}\b|(?::| =) \w{1,12}$")


class Wording(NamedTuple):
    """What a line's text says about one signature's match, whichever log the line is in."""

    form: Form = "report"
    exception: bool = False
    # The sender in a system log's prefix, without its pid.
    writer: str | None = None
    quoted: bool = False
    # Whether the line has a `dmesg` timestamp, and its lead-in is not a sentence.
    like_dmesg: bool = False

    @property
    def is_report_in_any_log(self) -> bool:
        return self.form == "report" and self.writer is None


class _Message:
    """A line, read on the assumption that its message starts after `prefix`. The match starts at `start`.

    Nothing here depends on the signature, so all signatures that match at one place of a line share the results.
    """

    def __init__(self, forms: ReportForms, line: bytes, prefix: Prefix, start: int) -> None:
        self._forms, self._line, self._start = forms, line, start
        self.prefix = prefix
        self.lead_in = line[prefix.message : start]
        self._opens_with: dict[str, bool] = {}
        self._lead_in_is: dict[str, bool] = {}
        self.is_exception = self.opens_with(forms.exception)

    def opens_with(self, pattern: str) -> bool:
        if pattern not in self._opens_with:
            self._opens_with[pattern] = bool(compiled(pattern).match(self._line, self.prefix.message))
        return self._opens_with[pattern]

    def lead_in_is(self, pattern: str) -> bool:
        if pattern not in self._lead_in_is:
            fits = len(self.lead_in) <= MAX_LEAD_IN_BYTES and compiled(pattern).fullmatch(self.lead_in)
            self._lead_in_is[pattern] = bool(fits) and not self.is_code_or_data
        return self._lead_in_is[pattern]

    @cached_property
    def beginning(self) -> bytes:
        """The lead-in and the first bytes of the match, with numbers and spacing normalised."""
        lead_in = b" ".join(_NUMBERS.sub(b"0", self.lead_in[: 2 * MAX_LEAD_IN_BYTES]).split())
        match = _NUMBERS.sub(b"0", self._line[self._start : self._start + 4 * _COMPARED_MATCH_BYTES])
        return lead_in + b"|" + match[:_COMPARED_MATCH_BYTES]

    @cached_property
    def is_code_or_data(self) -> bool:
        ends = self.lead_in[:MAX_LEAD_IN_BYTES] + self.lead_in[MAX_LEAD_IN_BYTES:][-MAX_LEAD_IN_BYTES:]
        return bool(compiled(self._forms.code_or_data).search(ends))

    @cached_property
    def is_sentence(self) -> bool:
        """A very long lead-in is not a sentence, but other output that lacked its newline."""
        return len(self.lead_in) <= MAX_LEAD_IN_BYTES and bool(_SENTENCE.search(self.lead_in))

    @cached_property
    def is_about_a_failure(self) -> bool:
        return bool(compiled(self._forms.about_a_failure).match(self.lead_in[:MAX_LEAD_IN_BYTES]))

    @cached_property
    def is_quoted(self) -> bool:
        """Whether the lead-in ends inside quotation marks, other than those that an emitter puts around its error."""
        opened: list[int] = []
        text = self.lead_in[-_MAX_SEARCHED_BYTES:]
        # The "x" takes the place of the match's first letter, so that a mark at the very end opens a quotation.
        for mark in _QUOTE_MARKS.finditer(text + b"x"):
            if mark["opens"]:
                opened.append(mark.start())
            elif opened:
                opened.pop()
        own_quote = self._forms.before_own_quote
        return not all(compiled(own_quote).search(text[max(0, at - MAX_LEAD_IN_BYTES) : at]) for at in opened)


class _MessageStarts:
    """Every place before a match at which the line's message may start."""

    def __init__(self, forms: ReportForms, parser: PrefixParser, line: bytes, match_start: int) -> None:
        self._forms, self._parser, self._line = forms, parser, line
        self._start = _start_of_word(line, match_start)
        prefixes = parser.partial_prefixes(line, self._start)
        self.in_prefix = [_Message(forms, line, each, self._start) for each in prefixes]
        self.after_prefix = self.in_prefix[-1]

    @cached_property
    def in_mid_line(self) -> list[_Message]:
        """The messages that begin after a progress bar, or after another rank's unfinished line."""
        outer, line, high = self.after_prefix.prefix, self._line, self._start
        if outer.message == high:
            return []
        messages = []
        low = max(outer.message, high - _MAX_SEARCHED_BYTES)
        marks = compiled(self._forms.before_new_message).finditer(line[low : high + MAX_LEAD_IN_BYTES])
        for mark in [mark for mark in marks if low + mark.end() <= high][-_MAX_NEW_MESSAGES:]:
            at = low + mark.end()
            # A mark at the very start only lengthens the outer prefix, so the message is still that program's.
            program = outer.program if mark.start() == 0 else None
            for inner in self._parser.partial_prefixes(line[at : high + MAX_LEAD_IN_BYTES], high - at):
                prefix = inner._replace(message=inner.message + at, program=program or inner.program)
                messages.append(_Message(self._forms, line, prefix, high))
        return messages


class ReportClassifier:
    """Decides in two steps: `wording` judges the text, once for each shape, and `form` adds the kind of log."""

    def __init__(self, ruleset: ExtractionRules, prefixes: Prefixes) -> None:
        self._forms, self._causes, self._prefixes = ruleset.report_forms, ruleset.causes, prefixes
        self._message_starts = lru_cache(maxsize=8)(partial(_MessageStarts, self._forms, prefixes))
        self._examples: dict[str, frozenset[bytes]] = {}

    def wording(self, signature: Signature, line: bytes, span: tuple[int, int]) -> Wording:
        if signature.role == "noise":
            return Wording(exception=any(each.is_exception for each in self._message_starts(line, len(line)).in_prefix))
        if not self._is_checked(signature):
            return Wording()
        starts = self._message_starts(line, span[0])
        message, prefix = starts.after_prefix, starts.after_prefix.prefix
        # A pattern may begin inside the system log's prefix, to name the sender itself.
        if signature.writer and not prefix.is_system_log:
            prefix = self._prefixes.prefix(line)
        writer = _writer_of(prefix)
        if message.is_quoted and message.beginning not in self._example_wordings(signature):
            return Wording("mention", writer=writer, quoted=True)

        messages = starts.in_prefix if writer else [*starts.in_prefix, *starts.in_mid_line]
        # The test is strict for a system log's signature, and for any that blames a node.
        strict = signature.log != "job" or self._is_node_fault(signature)
        rest = line[span[1] : span[1] + _MAX_BYTES_AFTER_MATCH]
        form: Form = "report"
        if not any(self._is_report(signature, each, rest, strict=strict) for each in reversed(messages)):
            form = "mention" if strict else _lenient_form(signature, message)
        exception = any(each.is_exception and not each.prefix.program for each in messages)
        return Wording(form, exception, writer, like_dmesg=prefix.dmesg and not message.is_sentence)

    def form(self, signature: Signature, wording: Wording, source: Source) -> Form:
        if wording.quoted or not self._is_checked(signature):
            return wording.form
        is_system_fault, in_system_log = signature.log != "job", source.log_class != "job"
        if wording.writer and signature.writer and (is_system_fault or in_system_log):
            return "report" if _accepts_writer(signature, wording.writer) else "mention"
        if wording.writer:
            # A program's exception in a system log is a report. The rules decide whether it concerns the job.
            trusted = wording.writer == KERNEL if is_system_fault else wording.exception and in_system_log
            return "report" if trusted else wording.form
        # The line names no sender, but the log's format may say who wrote all of it.
        writer = KERNEL if source.format == "dmesg" and wording.like_dmesg else source.format
        trusted = _accepts_writer(signature, writer) or (is_system_fault and not signature.writer and writer == KERNEL)
        return "report" if in_system_log and trusted else wording.form

    def last_writer(self, lines: bytes) -> str | None:
        """The last sender that these lines of a system log name."""
        writers = (_writer_of(self._prefixes.prefix(line)) for line in reversed(lines.split(b"\n")))
        return next(filter(None, writers), None)

    def _is_checked(self, signature: Signature) -> bool:
        """A site's pattern counts anywhere in a line, unless it blames a node or names its writer."""
        if signature.role not in ("cause", "downstream", "context") or (signature.at_end and signature.cause == "none"):
            return False
        return not signature.from_site or bool(signature.writer) or self._is_node_fault(signature)

    def _is_node_fault(self, signature: Signature) -> bool:
        cause = self._causes.get(signature.cause or "")
        return bool(signature.blames_node or signature.drain or (cause and cause.blames_node))

    def _is_report(self, signature: Signature, message: _Message, rest: bytes, *, strict: bool) -> bool:
        """Whether this message states the fault. `rest` is the text after the match."""
        prefix, forms = message.prefix, self._forms
        # A program that puts its name on a line only passes the words on, unless it logs an error or is the emitter.
        program = prefix.program or (_writer_of(prefix) if strict and signature.log == "job" else None)
        if program and prefix.level != "error" and not _accepts_writer(signature, program):
            return False
        if message.is_exception:
            return not (strict and message.opens_with(forms.from_a_server))
        if strict and prefix.level == "info":
            return False
        if message.opens_with(forms.job_opener if signature.log == "job" else forms.kernel_opener):
            return True
        if not message.lead_in:
            return not strict or self._is_whole_message(signature, message, rest)
        allowed = filter(None, (signature.lead_in, forms.failed_call, None if strict else forms.names_only))
        return any(map(message.lead_in_is, allowed)) or message.beginning in self._example_wordings(signature)

    def _is_whole_message(self, signature: Signature, message: _Message, rest: bytes) -> bool:
        """Whether a match at the start of a message is the whole statement, and not the subject of a sentence."""
        prefix = message.prefix
        if prefix.topic and not prefix.level and message.beginning not in self._example_wordings(signature):
            return False
        sentence = _SENTENCE_AFTER.match(rest)
        return not sentence or b"\n" + sentence[0] in self._example_wordings(signature)

    def _example_wordings(self, signature: Signature) -> frozenset[bytes]:
        """The `beginning` of each of the signature's examples, and a newline plus the word that follows its match."""
        if signature.id not in self._examples:
            found = set()
            for line in "\n".join(signature.matches).encode().split(b"\n"):
                if match := search_line(signature, line):
                    found |= {each.beginning for each in self._message_starts(line, match.start()).in_prefix}
                    if sentence := _SENTENCE_AFTER.match(line, match.end()):
                        found.add(b"\n" + sentence[0])
            self._examples[signature.id] = frozenset(found)
        return self._examples[signature.id]


def is_continuation(line: bytes, source: Source) -> bool:
    """Whether the line continues the message above it. `journalctl` indents such lines, and gives them no prefix."""
    return source.format in ("syslog", "journal") and line.startswith((b"    ", b"\t"))


def as_mention(signature: Signature, fields: Mapping[str, str]) -> tuple[Signature, dict[str, str]]:
    """The signature and fields for the event of a mention, which can be no more than a lead."""
    nowhere = Occurrence(0, b"")
    fault = Event(signature, Source(name="", log=""), nowhere, nowhere, fields).summary
    return _mention_of(signature), {name: fields[name] for name in _ORIGIN_FIELDS if name in fields} | {"fault": fault}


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
    """The sender's name, without its path and pid. A "kernel" with a pid is a process, and so keeps the pid."""
    writer = prefix.writer
    if prefix.is_kernel and (prefix.program or "").endswith("]"):  # a process wrote to the kernel's log
        writer = prefix.program
    if not writer:
        return None
    path, _, pid = writer.removesuffix("]").partition("[")
    name = path.rpartition("/")[2]
    if name == KERNEL and pid.strip("0"):
        return writer
    return None if name == _NO_WRITER else name


def _accepts_writer(signature: Signature, writer: str) -> bool:
    return signature.writer is not None and bool(compiled(signature.writer).fullmatch(writer.encode()))


def _lenient_form(signature: Signature, message: _Message) -> Form:
    """The form of a line that is not worded as a report, where its signature blames no node."""
    if message.is_code_or_data:
        return "mention"
    if signature.role != "cause":
        return "report"
    level = message.prefix.level
    if message.is_sentence and (level == "info" or not (level == "error" or message.is_about_a_failure)):
        return "mention"
    return "unclear"


def _start_of_word(line: bytes, position: int) -> int:
    """A match may begin in the middle of a name, such as an error code. The lead-in then ends before that name."""
    in_a_word = position and line[position - 1 : position + 1].replace(b"_", b"x").isalnum()
    word = _WORD_START.search(line, max(0, position - 41), position) if in_a_word else None
    return word.start() if word and not word[0][:1].isdigit() else position
