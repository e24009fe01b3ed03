"""Finds secrets by their position: a known program's short options and arguments, and the credentials in a URL."""

import re
from collections.abc import Iterator

from gpu_attribution.engine.text.secrets import NEXT_ARGUMENT, QUOTE, Span
from gpu_attribution.engine.text.secrets.values import is_random, line_before, user_and_password, value_at

_NEXT_WORD = f"(?:{NEXT_ARGUMENT}|, )(?:[bu]?{QUOTE})?"
_LOGIN = (
    r"(?:docker|podman|nerdctl|buildah|skopeo|oras|crane|helm|apptainer|singularity|az|oc|argocd|cf|ngc)"
    rf"(?: --[\w-]{{1,20}}[ =]\S{{1,200}})?(?:{_NEXT_WORD}(?:registry|remote|auth|acr))?{_NEXT_WORD}login"
)
# A program, its option, and whether the option takes `user:password`.
_OPTIONS = [
    (re.compile(rf"(?<![\w-])(?:{program})(?![\w.-])"), re.compile(rf"(?<![^\s\"'])(?:{option})"), is_pair)
    for program, option, is_pair in (
        ("curl", rf"-[fsSLkvIiO]{{0,6}}[uU](?:{NEXT_ARGUMENT})?|--(?:proxy-)?user(?:=|{NEXT_ARGUMENT})", True),
        ("curl", rf"(?:-b|--cookie){NEXT_ARGUMENT}(?=\S{{1,100}}=)", False),
        ("skopeo|podman|buildah", rf"--(?:src-|dest-)?creds(?:=|{NEXT_ARGUMENT})", False),
        (f"{_LOGIN}|twine|mongosh", f"-p(?:=|{NEXT_ARGUMENT})?", False),
        ("mysql|mysqldump|mariadb", r"-p(?=[^\s,])(?![\"'][,\]])", False),
        ("redis-cli", f"-a{NEXT_ARGUMENT}", False),
    )
]
_MAX_COMMAND_LENGTH = 2000
# The password of 'user':'password'.
_SEPARATELY_QUOTED = re.compile(r"""["']:["']?([^\s"']{1,500})|(?<=:)["']([^"'\s,][^"'\n]{0,500})["']""")
_NEXT_COMMAND = re.compile(r" (?:&&|\|\|?) |; ")
# Only the first -p counts. A later one belongs to the program that sshpass runs.
_SSHPASS = re.compile(rf"sshpass{_NEXT_WORD}-p(?:{NEXT_ARGUMENT})?")
_MINIO = re.compile(r"\bmc alias set(?: \S{1,200}+){3} ")
_KEY_ARGUMENT = re.compile(
    rf"(?:wandb|swanlab|vault){_NEXT_WORD}login(?:(?:{QUOTE})?{_NEXT_WORD}(?:-[\w=:/.-]{{1,200}}|https?://[\w:/.-]{{1,200}})){{0,6}}"
    rf"{_NEXT_WORD}(\w[\w.-]{{5,}})",
    re.ASCII,
)
_READS_A_SECRET = r"(?:--password-stdin|--with-token|wandb login[ \r]*$)"
# A secret that is echoed into a login: in a pipe, or on neighbouring lines of a shell trace, in either order.
_PIPED = re.compile(
    rf"(?:echo(?: -n)?|printf \S{{1,6}}) (?=(?:[^\s'\"]{{1,4000}}+|'[^'\n]{{1,4000}}+'|\"[^\"\n]{{1,4000}}+\")"
    rf"(?: ?\||\r?\n[^\n+]{{0,80}}\+)[^\n]{{0,300}}{_READS_A_SECRET})"
    r"|--password-stdin[^\n]{0,300}+\n[^\n+]{0,80}\+ echo(?: -n)? (?=\S{1,4000}+\r?$)"
    r"|--password-stdin[^\n<]{0,300}<<< ?",
    re.MULTILINE,
)
_PYTHON_PAIR = re.compile(rf"(?:auth=|BasicAuth|DigestAuth)\({QUOTE}[^\"'\n]{{0,200}}+{QUOTE}, ?(?={QUOTE})")
# The `user:password@` of a URL. It excludes an image's digest, a port before a path, and Azure's container@account.
_URL_USER = re.compile(
    r"""(?<!abfs)(?<!abfss)(?<!wasb)(?<!wasbs)://([^\s/:"'|]{0,500}(?::(?:[^\s/"'|]{0,2000}"""
    r"""|(?!\d+/)[\w+/=]{1,100}))?)@(?!sha256:)(?=[\w\[$/{])""",
    re.ASCII,
)
_SIGNED_URL = re.compile(
    r"[?&;](?:x-(?:amz|goog)-)?(?:signature|sig|credential)=([\w%/+=.-]+)", re.ASCII | re.IGNORECASE
)


def find_options(text: str) -> Iterator[Span]:
    for program, option, is_pair in _OPTIONS:
        if not program.search(text):
            continue
        position = 0
        while found := option.search(text, position):
            value, position = value_at(text, found.end()), found.end()
            is_given = value.is_literal and not value.text.startswith("-")
            if is_given and program.search(_command_before(text, found.start())):
                start, position = value.span
                if is_pair and (apart := _SEPARATELY_QUOTED.match(text, position)):
                    yield apart.span(apart.lastindex or 1)
                yield from user_and_password(text, start, position) if is_pair else [(start, position)]


def _command_before(text: str, position: int) -> str:
    """The shell command that `position` is in, up to there. Continued lines are joined."""
    joined = re.sub(r"[\\,]\r?\n", " ", text[max(0, position - _MAX_COMMAND_LENGTH) : position])
    unquoted = re.sub(r"""'[^'\n]*; [^'\n]*'|"[^"\n]*; [^"\n]*["]""", "", line_before(joined, len(joined), len(joined)))
    return str(_NEXT_COMMAND.split(unquoted)[-1])


def find_arguments(text: str) -> Iterator[Span]:
    for found in _KEY_ARGUMENT.finditer(text):
        if len(found[1]) >= 16 or re.search(r"\d", found[1]) or is_random(found[1]):
            yield found.span(1)
    for pattern in (_SSHPASS, _MINIO, _PIPED, _PYTHON_PAIR):
        position = 0
        while before := pattern.search(text, position):
            value, position = value_at(text, before.end()), before.end()
            if value.is_literal:
                start, position = value.span
                yield start, position


def find_in_urls(text: str) -> Iterator[Span]:
    for found in _URL_USER.finditer(text):
        yield from user_and_password(text, *found.span(1))
    yield from (found.span(1) for found in _SIGNED_URL.finditer(text))
