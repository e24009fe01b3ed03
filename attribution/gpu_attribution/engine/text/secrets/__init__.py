"""Finds where secrets stand in text, for `masking`. Each finder yields the start and the end of each secret."""

# The last word of a name that may hold a secret.
SECRET_NAME = r"pass(?:word|wd|phrase)?|pwd?|secret|token|key|jwt|cred(?:ential)?s?|auth|pat|bearer|session_?id"
NAME_SUFFIX = r"(?:_?\d\d?|_b64|_base(?:64)?|_value)?"
