"""The catalog of causes and rules."""

import re
from collections import defaultdict

from fastapi import APIRouter, Response

from gpu_attribution.dashboard.admission import CallerSite, for_users
from gpu_attribution.engine.model.definitions import Metric, Signature

router = APIRouter()


@router.get("/rules")
@for_users
def rules(site: CallerSite) -> Response:
    definitions: list[Signature | Metric] = [*site.ruleset.signatures, *site.ruleset.metrics]
    signatures_by_cause = defaultdict(list)
    for each in sorted(definitions, key=lambda each: each.id):
        summary = re.sub(r"\{\w+\}", "\N{HORIZONTAL ELLIPSIS}", each.summary)
        signatures_by_cause[each.cause].append((each.id, summary))
    return site.page("rules.html", ruleset=site.ruleset, signatures_by_cause=signatures_by_cause)
