"""Finds secrets in text, for `masking`. Each finder yields the start and end offsets of the secrets that it knows."""

Span = tuple[int, int]

# A quote, which may be escaped because the text is itself inside a string.
QUOTE = r"""\\{0,3}["']"""
# What a launcher or a logger puts before each line, such as "3: " or "[rank3]: ".
LINE_BREAK = r"\r?\n(?:[^\n\"']{0,80}?[:\]] )?[ \t]{0,40}"
# Between two arguments: of a command line, or of a printed list, on one line or several.
NEXT_ARGUMENT = rf"(?:[ \t]{{1,40}}(?:\\{LINE_BREAK})?|{QUOTE},(?: |{LINE_BREAK})?(?=[bu]?{QUOTE}))"
# The last word of a name that may hold a secret, and what may follow that word, as in `TOKEN_B64`.
SECRET_NAME = r"pass(?:word|wd|phrase)?|pwd?|secret|token|key|jwt|cred(?:ential)?s?|auth|pat|bearer|session_?id"
NAME_SUFFIX = r"(?:_?\d\d?|_b64|_base(?:64)?|_value)?"
