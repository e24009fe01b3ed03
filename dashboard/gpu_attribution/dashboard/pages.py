"""The pages. None changes anything."""

import re
import time
from itertools import groupby
from typing import Annotated, Literal

import fastapi
from fastapi import APIRouter, Depends, HTTPException, Response
from fastapi.responses import RedirectResponse, StreamingResponse

from gpu_attribution.blueprint.core.records import Filters
from gpu_attribution.blueprint.features.advice.current import current_advice, nodes_now
from gpu_attribution.blueprint.fleet.suspects.node_record import node_record
from gpu_attribution.blueprint.fleet.suspects.survey import latest_survey
from gpu_attribution.blueprint.store import nodes, totals
from gpu_attribution.blueprint.store.admissions import find_workload_job
from gpu_attribution.blueprint.store.corrections import Corrections
from gpu_attribution.blueprint.store.search import DiagnosisSearch
from gpu_attribution.dashboard import job_list
from gpu_attribution.dashboard.admission import for_users
from gpu_attribution.dashboard.baselines import compared
from gpu_attribution.dashboard.job_list import OptionalName, Query
from gpu_attribution.dashboard.job_page import COLLECTORS, job_values
from gpu_attribution.dashboard.overview import PERIODS, SERIES, Overview
from gpu_attribution.dashboard.rendering import url
from gpu_attribution.dashboard.sign_in import Seen, require_sign_in
from gpu_attribution.dashboard.site import HEADERS, Here, Site

router = APIRouter(dependencies=[Depends(require_sign_in)])

_PAGE = 50
_ON_THE_OVERVIEW = 8
_Query = Annotated[Query, fastapi.Query()]


@router.get("/")
@for_users
def overview(site: Seen, period: Literal["24h", "7d", "30d", "90d"] = "30d", cluster: OptionalName = None) -> Response:
    if not site.caller.is_operator:
        return _own_overview(site, period, cluster)
    clusters, chosen, now = totals.clusters(site.database), PERIODS[period], time.time()
    if not clusters:
        return site.page("empty.html")
    since = chosen.since(now)
    suspects = nodes.recently_blamed(site.database, since, cluster, _ON_THE_OVERVIEW)
    return site.page(
        "overview.html",
        figures=Overview(totals.totals_since(site.database, chosen.span, since, cluster), chosen, now),
        suspects=suspects,
        now=nodes_now(site.database, site.config, [(each.cluster, each.node) for each in suspects]),
        repeaters=latest_survey(site.database, site.config, cluster),
        latest=DiagnosisSearch(site.database)
        .page(Filters(cluster=cluster, without_successes=True), _ON_THE_OVERVIEW)
        .rows,
        period=period,
        cluster=cluster,
        clusters=list(filter(None, clusters)),
        PERIODS=PERIODS,
        SERIES=SERIES,
        COLLECTORS=COLLECTORS,
    )


def _own_overview(site: Site, period: str, cluster: str | None) -> Response:
    chosen, now = PERIODS[period], time.time()
    sums = totals.user_totals_since(site.database, site.caller, chosen.span, chosen.since(now), cluster)
    return site.page(
        "own_overview.html",
        figures=Overview(sums, chosen, now),
        latest=site.search.page(Filters(cluster=cluster, without_successes=True), _ON_THE_OVERVIEW).rows,
        period=period,
        cluster=cluster,
        PERIODS=PERIODS,
        SERIES=SERIES,
    )


@router.get("/jobs")
@for_users
def jobs(site: Seen, query: _Query) -> Response:
    if not site.caller.is_operator:
        clusters = totals.user_clusters(site.database, site.caller)
    elif not (clusters := totals.clusters(site.database)):
        return site.page("empty.html")
    page = site.search.page(query.filters(), _PAGE, query.cursor)
    return site.page("jobs.html", page=page, query=query, choices=job_list.choices(clusters, site.ruleset.causes))


@router.get("/jobs.csv")
@for_users
def export(site: Seen, query: _Query) -> Response:
    headers = HEADERS | {"Content-Disposition": 'attachment; filename="jobs.csv"'}
    rows = job_list.as_csv(site, query.filters())
    return StreamingResponse(rows, headers=headers, media_type="text/csv; charset=utf-8")


@router.get("/find")
@for_users
def find(site: Seen, q: OptionalName = None) -> Response:
    """To the job, else to the node, of that name."""
    search = site.search
    rows = search.page(Filters(job_or_array=q), _PAGE).rows if q else []
    if q and not rows and (owner := find_workload_job(site.database, q)):
        rows = search.page(Filters(job_id=owner), _PAGE).rows
    if len({(row.cluster, row.job_id) for row in rows}) == 1:
        return RedirectResponse(f"/diagnoses/{rows[0].diagnosis_id}", 303)
    if q and not rows and site.caller.is_operator and nodes.node_history(site.database, q):
        return RedirectResponse(url(f"/nodes/{q}"), 303)
    return RedirectResponse(url("/jobs", job=q), 303)


@router.get("/diagnoses/{id}")
@for_users
def job(site: Seen, id: str, baseline: OptionalName = None) -> Response:
    record = site.record(int(id)) if re.fullmatch("[0-9]{1,18}", id) else None
    if record is None:
        raise HTTPException(404, "No diagnosis has this id. Search for the job by its own id.")
    search, workload = site.search, record.diagnosis.workload
    advice = current_advice(site.database, site.config, record.diagnosis) if site.caller.is_operator else ()
    return site.page(
        "job.html",
        record=record,
        attempts=search.attempts_of(workload, record.attempt_id),
        history=search.history(record.attempt_id),
        corrections=Corrections(site.database).of_attempt(record.attempt_id),
        **job_values(compared(site, record, baseline), site.ruleset.causes, record.provisional, advice),
    )


@router.get("/nodes/{name}")
def node(site: Here, name: str, query: _Query) -> Response:
    history = nodes.node_history(site.database, name, query.cluster) if name.isprintable() else None
    if history is None:
        raise HTTPException(404, "No stored job ran on a node of this name.")
    page = DiagnosisSearch(site.database).page(query.model_copy(update={"node": name}).filters(), _PAGE, query.cursor)
    roles = nodes.node_roles(site.database, name, [row.id for row in page.rows])
    record = node_record(site.database, site.config, name, query.cluster)
    now = nodes_now(
        site.database, site.config, [(each, name) for each in history.clusters if query.cluster in (None, each)]
    )
    return site.page(
        "node.html", name=name, history=history, record=record, page=page, roles=roles, query=query, now=now
    )


@router.get("/rules")
@for_users
def rules(site: Seen) -> Response:
    ruleset = site.ruleset
    evidence = [(each.cause or "", each.id, each.summary) for each in ruleset.signatures]
    evidence += [(each.cause or "", each.id, each.summary) for each in ruleset.metrics]
    signs = {
        cause: [(name, re.sub(r"\{\w+\}", "\N{HORIZONTAL ELLIPSIS}", summary)) for _, name, summary in own]
        for cause, own in groupby(sorted(evidence), key=lambda each: each[0])
    }
    return site.page("rules.html", ruleset=ruleset, signs=signs)
