"""What `attribution check` says of alerts. It sends nothing, and shows no URL."""

import time
from collections.abc import Iterator

from gpu_attribution.blueprint.core.backend import Check
from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
from gpu_attribution.blueprint.features.alerts.content import dashboard_url
from gpu_attribution.blueprint.features.alerts.dispatcher import AlertDispatcher
from gpu_attribution.blueprint.features.alerts.webhook import NotDelivered, Webhook
from gpu_attribution.blueprint.store.alerts import EXPIRED, PENDING, REJECTED, Deliveries
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.engine.text.wording import duration, plural


def check_alerts(pipeline: Pipeline) -> Iterator[Check]:
    config = pipeline.config
    database = Database(config.database())
    AlertDispatcher(pipeline, database)  # checks the filters
    for name, settings in config.alerts.webhooks.items():
        yield _webhook(name, Webhook(settings), Deliveries(database))
    if not config.alerts.dashboard_url:
        fix = "Set alerts.dashboard_url to the address at which people open the dashboard."
        yield Check("alerts", "warning", f"links lead to {dashboard_url(config)}", fix)
    for name in pipeline.scheduler.swept if any(each.stalls for each in config.alerts.webhooks.values()) else ():
        if not hasattr(pipeline.scheduler[name], "running"):
            fix = "Give it a `running` method, or set `stalls = false` for each webhook."
            yield Check("alerts", "warning", f"{name} does not list running jobs, so no stall is noticed", fix)


def _webhook(name: str, webhook: Webhook, deliveries: Deliveries) -> Check:
    subject, test = f"webhook {name}", f"`attribution alerts test {name}`"
    try:
        webhook.url()
        webhook.tls()
    except NotDelivered as error:
        return Check(subject, "failed", str(error))
    states = deliveries.standing(name).states
    if (first := deliveries.first(name)) and first.error:
        waited = duration(time.time() - first.queued)
        summary = f"{plural(states[PENDING], 'alert')} waiting, the oldest for {waited}: {first.error}"
        return Check(subject, "failed", summary, f"Try it with {test}; what waits is sent once it answers.")
    if lost := states[REJECTED] + states[EXPIRED]:
        return Check(
            subject, "warning", f"{plural(lost, 'alert')} never arrived", "`attribution alerts list` says why."
        )
    return Check(subject, "ok", f"{states['sent']:,} sent, {states[PENDING]:,} waiting; {test} tries it")
