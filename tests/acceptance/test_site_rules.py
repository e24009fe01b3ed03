import json
import re

import pytest

from gpu_attribution.blueprint import diagnose
from gpu_attribution.engine import RuleError
from helpers.command import attribution
from helpers.support import EXAMPLE, OFF_THE_BUS, ROOT, ruleset, write

SITE = ROOT / "examples" / "site-rules"
SIGNATURE = """\
[[signature]]
id = "licence"
pattern = 'licence server (?P<server>\\S+) is down'
role = "cause"
cause = "app.environment"
summary = "no licence from {server}"
matches = [
    "licence server a is down",
    "licence server b is down",
]
"""


def test_every_built_in_example_holds():
    code, out, _ = attribution("rules", "check", "--rules", SITE)
    assert code == 0, out


def test_a_site_adds_a_signature(tmp_path):
    write(tmp_path, {"rules/site.toml": SIGNATURE, "job/out.log": "ERROR licence server lic-1 is down\n"})
    plain, extended = diagnose(tmp_path / "job"), diagnose(tmp_path / "job", rules=tmp_path / "rules")
    assert (plain.cause, extended.cause) == ("unknown", "app.environment")
    assert "no licence from lic-1" in extended.summary
    assert plain.ruleset != extended.ruleset


def test_a_site_disables_signatures_and_rules(tmp_path):
    write(tmp_path, {"one/off.toml": 'disable = ["Gb200PriorityRootCause"]', "two/off.toml": 'disable = ["xid"]'})
    assert "Gb200PriorityRootCause" not in diagnose(EXAMPLE, rules=tmp_path / "one").rules_fired
    assert diagnose(EXAMPLE, rules=tmp_path / "two").cause == "app.cuda_error"


def test_the_example_python_rule_decides_a_role(tmp_path):
    write(tmp_path, {"syslog": f"Mar  4 12:00:00 burnin-3 kernel: {OFF_THE_BUS}\n"})
    diagnosis = json.loads(attribution("diagnose", tmp_path, "--json", "--rules", SITE)[1])
    assert (diagnosis["cause"], diagnosis["symptoms"][0]["rule"]) == ("unknown", "burn_in_nodes")


def test_the_manual_quotes_the_examples():
    manual = (ROOT / "docs" / "how-to" / "writing-rules.md").read_text()
    assert all(path.read_text() in manual for path in SITE.glob("*.*"))


def test_check_names_the_line_of_a_bad_example(tmp_path):
    write(
        tmp_path,
        {"site.toml": SIGNATURE.replace("b is down", "b is up") + 'ignores = ["if licence server c is down"]\n'},
    )
    code, out, _ = attribution("rules", "check", "--rules", tmp_path)
    assert code == 1
    assert f"{tmp_path}/site.toml:9: licence: does not match: licence server b is up" in out
    assert f"{tmp_path}/site.toml:11: licence: should ignore, but matches" in out


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.toml",
            "\n" + SIGNATURE.replace("(?P<server>", "(?P<server"),
            r"a.toml:2: signature licence: pattern is not a regular",
        ),
        ("a.toml", SIGNATURE.replace("app.environment", "app.licence"), "a.toml:1: .* unknown cause 'app.licence'"),
        ("a.toml", SIGNATURE.replace("summary", "sumary"), "a.toml:1: .* unknown key 'sumary'"),
        ("a.toml", SIGNATURE.replace('"cause"', '"root"'), "a.toml:1: .* role: input should be"),
        ("a.toml", SIGNATURE.replace("{server}", "{host}"), "no pattern has a group named 'host'"),
        ("a.toml", SIGNATURE.replace("is down'", "is down|.'"), "needs 3 or more characters of fixed text"),
        ("a.toml", SIGNATURE * 2, "a.toml:11: signature licence is also at"),
        (
            "a.toml",
            "\n[[signature]]\nid = 'nccl-setting'\nrole = 'note'\npattern = 'NCCL INFO (?P<name>\\w+) is set'",
            "a.toml:2: signature nccl-setting: the pattern needs a group named 'value'",
        ),
        ("a.toml", "\n\nid = ?", "a.toml:3: not valid TOML"),
        ("a.toml", 'disable = ["nothing"]', "cannot disable 'nothing'"),
        ("a.py", "\nimport nowhere", "a.py:2: ModuleNotFoundError"),
        (
            "a.py",
            "from gpu_attribution.engine import *\n@rule(Phase.SCOPE)\ndef broken(job):\n    yield 1 / 0",
            "a.py:2: rule broken failed: ZeroDivisionError",
        ),
    ],
)
def test_a_broken_rule_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(RuleError, match=message):
        diagnose(EXAMPLE, rules=write(tmp_path, {name: content}))


def test_a_review_that_a_sites_note_breaks_is_named(tmp_path):
    note = "[[signature]]\nid = 'nccl-setting'\nrole = 'note'\npattern = 'INFO (?P<name>NCCL_\\w+) is(?P<value> .+)?'"
    write(tmp_path, {"out.log": "gpu-1:70:91 [0] NCCL INFO NCCL_P2P_DISABLE is\n"})
    with pytest.raises(RuleError, match=r"review \w+ failed: KeyError: 'value'"):
        diagnose(tmp_path / "out.log", rules=write(tmp_path / "rules", {"a.toml": note}))


def test_list_and_show():
    listing = attribution("rules", "list")[1]
    assert all(name in listing for name in ("HandleXidBurstEvents", "cuda-out-of-memory", *ruleset().causes))
    assert "app.gpu_oom" in attribution("rules", "show", "cuda-out-of-memory")[1]
    assert "three minutes" in " ".join(attribution("rules", "show", "HandleXidBurstEvents")[1].split())
    assert "gpu.off_bus" in attribution("rules", "show", "xid-79")[1]
    code, _, error = attribution("rules", "show", "cuda-out-of-memry")
    assert code == 2 and "did you mean cuda-out-of-memory" in error


def test_the_catalog_page_is_current():
    assert (
        attribution("rules", "list", "--markdown")[1] == (ROOT / "docs" / "reference" / "rule-catalog.md").read_text()
    ), "run `make docs`"


def test_a_rule_in_a_subfolder_that_prints_leaves_the_json_whole(tmp_path):
    code, out, error = attribution(
        "diagnose", EXAMPLE, "--json", "--rules", write(tmp_path, {"team/a.py": "print('hello')"})
    )
    assert (code, json.loads(out)["schema_version"], error) == (0, 1, "hello\n")


def slow_site(folder, pattern, more=""):
    signature = f"[[signature]]\nid = 'slow'\nrole = 'context'\npattern = '{pattern}'\nmatches = ['lease a b c lost']\n"
    return write(folder / "rules", {"site.toml": signature + more})


BACKTRACKS = r"site\.toml:1: signature slow: a pattern backtracks, and took more than the limit of 1 s"
POLYNOMIAL = r"lease .* .* .*l.*[s-u]$"


@pytest.mark.slow
def test_a_pattern_that_explodes_is_refused_as_it_is_loaded(tmp_path):
    with pytest.raises(RuleError, match=BACKTRACKS):
        diagnose(EXAMPLE, rules=slow_site(tmp_path, r"lease (\w|\w\w)+$"))


@pytest.mark.slow
def test_check_finds_a_pattern_that_is_slow_only_on_long_lines(tmp_path):
    code, out, _ = attribution("rules", "check", "--rules", slow_site(tmp_path, POLYNOMIAL))
    assert code == 1
    assert re.search(BACKTRACKS, out)


@pytest.mark.slow
@pytest.mark.parametrize(("pattern", "more"), [(POLYNOMIAL, ""), ("is lost", f"before = '{POLYNOMIAL}'")])
def test_a_pattern_that_backtracks_on_a_log_is_stopped(pattern, more, tmp_path):
    write(tmp_path, {"out.log": "lease " * 600 + "\nit is lost!\n"})
    with pytest.raises(RuleError, match=BACKTRACKS + " on 3,600 bytes that begin 'lease lease"):
        diagnose(tmp_path / "out.log", rules=slow_site(tmp_path, pattern, more))
