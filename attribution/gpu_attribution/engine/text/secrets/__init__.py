"""Finds secrets in text, for `masking`. Each finder yields the start and end offsets of the secrets that it knows."""

# The last word of a name that may hold a secret, and what may follow that word, as in `TOKEN_B64`.
SECRET_NAME = r"pass(?:word|wd|phrase)?|pwd?|secret|token|key|jwt|cred(?:ential)?s?|auth|pat|bearer|session_?id"
NAME_SUFFIX = r"(?:_?\d\d?|_b64|_base(?:64)?|_value)?"
