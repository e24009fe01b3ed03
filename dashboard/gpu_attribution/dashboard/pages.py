"""The pages. None changes anything."""

import re
import time
from itertools import groupby
from typing import Annotated, Literal

import fastapi
from fastapi import APIRouter, Depends, HTTPException, Response
from fastapi.responses import RedirectResponse, StreamingResponse

from gpu_attribution.blueprint.store import nodes, totals
from gpu_attribution.blueprint.store.admissions import job_of_workload
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.blueprint.store.search import Filters, Search
from gpu_attribution.dashboard import job_list
from gpu_attribution.dashboard.job_list import OptionalName, Query
from gpu_attribution.dashboard.job_page import COLLECTORS, job_values
from gpu_attribution.dashboard.overview import PERIODS, SERIES, Overview
from gpu_attribution.dashboard.rendering import url
from gpu_attribution.dashboard.sign_in import require_sign_in
from gpu_attribution.dashboard.site import HEADERS, Here

router = APIRouter(dependencies=[Depends(require_sign_in)])

_PAGE = 50
_ON_THE_OVERVIEW = 8
_Query = Annotated[Query, fastapi.Query()]


@router.get("/")
def overview(site: Here, period: Literal["24h", "7d", "30d", "90d"] = "30d", cluster: OptionalName = None) -> Response:
    clusters, chosen, now = totals.clusters(site.database), PERIODS[period], time.time()
    if not clusters:
        return site.page("empty.html")
    since = chosen.since(now)
    return site.page(
        "overview.html",
        figures=Overview(totals.totals_since(site.database, chosen.span, since, cluster), chosen, now),
        suspects=nodes.suspects(site.database, since, cluster, _ON_THE_OVERVIEW),
        latest=Search(site.database).page(Filters(cluster=cluster, without_successes=True), _ON_THE_OVERVIEW).rows,
        period=period,
        cluster=cluster,
        clusters=list(filter(None, clusters)),
        PERIODS=PERIODS,
        SERIES=SERIES,
        COLLECTORS=COLLECTORS,
    )


@router.get("/jobs")
def jobs(site: Here, query: _Query) -> Response:
    if not (clusters := totals.clusters(site.database)):
        return site.page("empty.html")
    page = Search(site.database).page(query.filters(), _PAGE, query.cursor)
    return site.page("jobs.html", page=page, query=query, choices=job_list.choices(clusters, site.ruleset.causes))


@router.get("/jobs.csv")
def export(site: Here, query: _Query) -> Response:
    headers = HEADERS | {"Content-Disposition": 'attachment; filename="jobs.csv"'}
    rows = job_list.as_csv(Search(site.database), query.filters())
    return StreamingResponse(rows, headers=headers, media_type="text/csv; charset=utf-8")


@router.get("/find")
def find(site: Here, q: OptionalName = None) -> Response:
    """To the job, else to the node, of that name."""
    search = Search(site.database)
    rows = search.page(Filters(job_or_array=q), _PAGE).rows if q else []
    if q and not rows and (owner := job_of_workload(site.database, q)):
        rows = search.page(Filters(job_id=owner), _PAGE).rows
    if len({(row.cluster, row.job_id) for row in rows}) == 1:
        return RedirectResponse(f"/diagnoses/{rows[0].diagnosis_id}", 303)
    if q and not rows and nodes.node_history(site.database, q):
        return RedirectResponse(url(f"/nodes/{q}"), 303)
    return RedirectResponse(url("/jobs", job=q), 303)


@router.get("/diagnoses/{id}")
def job(site: Here, id: str) -> Response:
    record = Diagnoses(site.database).get(int(id)) if re.fullmatch("[0-9]{1,18}", id) else None
    if record is None:
        raise HTTPException(404, "No diagnosis has this id. Search for the job by its own id.")
    search, workload = Search(site.database), record.diagnosis.workload
    return site.page(
        "job.html",
        record=record,
        attempts=search.attempts_of(workload, record.attempt_id),
        history=search.history(record.attempt_id),
        **job_values(record.diagnosis, site.ruleset.causes, record.provisional),
    )


@router.get("/nodes/{name}")
def node(site: Here, name: str, query: _Query) -> Response:
    history = nodes.node_history(site.database, name, query.cluster) if name.isprintable() else None
    if history is None:
        raise HTTPException(404, "No stored job ran on a node of this name.")
    page = Search(site.database).page(query.model_copy(update={"node": name}).filters(), _PAGE, query.cursor)
    roles = nodes.roles_of(site.database, name, [row.id for row in page.rows])
    return site.page("node.html", name=name, history=history, page=page, roles=roles, query=query)


@router.get("/rules")
def rules(site: Here) -> Response:
    ruleset = site.ruleset
    evidence = [(each.cause or "", each.id, each.summary) for each in ruleset.signatures]
    evidence += [(each.cause or "", each.id, each.summary) for each in ruleset.metrics]
    signs = {
        cause: [(name, re.sub(r"\{\w+\}", "\N{HORIZONTAL ELLIPSIS}", summary)) for _, name, summary in own]
        for cause, own in groupby(sorted(evidence), key=lambda each: each[0])
    }
    return site.page("rules.html", ruleset=ruleset, signs=signs)
