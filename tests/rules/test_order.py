"""A rule or review that is missing from order.py would silently never run."""

import importlib
import pkgutil
from collections import Counter

import gpu_attribution.rules
from gpu_attribution.engine.correlate.ruleset import Review, Rule
from gpu_attribution.rules.order import REVIEWS, RULES


def defined(kind):
    found = pkgutil.walk_packages(gpu_attribution.rules.__path__, "gpu_attribution.rules.")
    modules = [importlib.import_module(each.name) for each in found]
    return {value for module in modules for value in vars(module).values() if isinstance(value, kind)}


def test_every_rule_is_listed_once():
    assert Counter(RULES) == Counter(defined(Rule))


def test_every_review_is_listed_once():
    assert Counter(REVIEWS) == Counter(defined(Review))


def test_no_two_share_a_name():
    names = Counter(each.name for each in (*RULES, *REVIEWS))
    assert [name for name, count in names.items() if count > 1] == []


def test_rules_are_listed_in_phase_order():
    phases = [each.phase for each in RULES]
    assert phases == sorted(phases)
