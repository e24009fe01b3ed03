"""What a line holds before the words that a signature matched: its prefix, and then the lead-in of its message.

Nothing here depends on the signature, so the several that match at one place of a line share the work.
"""

import re
from collections.abc import Iterator
from functools import cached_property

from gpu_attribution.engine.model.ruleset import ReportForms
from gpu_attribution.engine.text.patterns import compiled
from gpu_attribution.engine.text.prefix import Prefix, PrefixParser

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
