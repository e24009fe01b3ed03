"""What an operator does with alerts: check the settings, list alerts, send a test, and retry."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpu_attribution.blueprint.core.backend import Check
from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
from gpu_attribution.blueprint.features.alerts.content import Content, dashboard_url, sample_alert, with_links
from gpu_attribution.blueprint.features.alerts.dispatcher import AlertDispatcher
from gpu_attribution.blueprint.features.alerts.webhook import NotDelivered, Webhook
from gpu_attribution.blueprint.store.alerts import EXPIRED, PENDING, REJECTED, SENT, STATES, Deliveries
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.text.clock import to_datetime
from gpu_attribution.engine.text.wording import duration, plural


class RetryResult(NamedTuple):
    sent: int
    waiting: int
    # Whether any try failed.
    failed: bool


def select_webhooks(config: Config, name: str | None) -> list[str]:
    """The named webhook; with no name, all of them."""
    names = list(config.alerts.webhooks)
    if not names:
        raise WrongCall("no webhook is configured; add an [alerts.webhooks.NAME] table with a `url`")
    if name and name not in names:
        raise WrongCall(f"no webhook has that name, but {', '.join(names)}")
    return [name] if name else names


def list_alerts(config: Config, limit: int, webhook: str | None, state: str | None) -> list[Content]:
    """The latest alerts, each with a `delivery` field that says how its delivery went."""
    if state and state not in STATES:
        raise WrongCall(f"--state: should be one of {', '.join(STATES)}")
    deliveries = Deliveries(Database(config.database()))
    items = []
    for alert in deliveries.recent(limit, webhook and select_webhooks(config, webhook)[0], state):
        next_try = deliveries.backoff(alert.webhook)[1] if alert.state == PENDING else None
        delivery = {name: getattr(alert, name) for name in ("webhook", "state", "tries", "error")}
        delivery |= {"last_try_at": to_datetime(alert.tried), "next_try_at": to_datetime(next_try or None)}
        items.append(with_links(alert.content, deliveries.jobs(alert), config) | {"delivery": delivery})
    return items


def send_test_alert(config: Config, name: str) -> None:
    """Sends at once, past filters and queue. Raises NotDelivered if it is not taken."""
    Webhook(config.alerts.webhooks[name]).post(with_links(sample_alert(), (), config))


def retry_alerts(config: Config, names: Sequence[str], ids: Sequence[str] | None) -> dict[str, RetryResult]:
    """Sends these webhooks' waiting alerts now, and the rejected or expired ones in `ids`."""
    pipeline, database = Pipeline(config), Database(config.database())
    dispatcher, deliveries = AlertDispatcher(pipeline, database), Deliveries(database)
    if ids and not sum(deliveries.requeue(name, ids) for name in names):
        raise WrongCall("no rejected or expired alert has such an id; see `attribution alerts list`")
    before = {name: deliveries.status(name) for name in names}
    for name in names:
        deliveries.set_backoff(name, 0, 0)
    dispatcher.deliver()
    results = {}
    for name, earlier in before.items():
        now = deliveries.status(name)
        results[name] = RetryResult(now.sent - earlier.sent, now.states[PENDING], now.failures > earlier.failures)
    return results


def check_alerts(pipeline: Pipeline) -> Iterator[Check]:
    """The lines of `attribution check` about alerts. It sends nothing, and shows no URL."""
    config = pipeline.config
    database = Database(config.database())
    AlertDispatcher(pipeline, database)  # raises if a webhook's filter is wrong
    for name, settings in config.alerts.webhooks.items():
        yield _check_webhook(name, Webhook(settings), Deliveries(database))
    if not config.alerts.dashboard_url:
        fix = "Set alerts.dashboard_url to the address at which people open the dashboard."
        yield Check("alerts", "warning", f"links lead to {dashboard_url(config)}", fix)
    if not any(each.stalls for each in config.alerts.webhooks.values()):
        return
    for name in pipeline.scheduler.swept:
        if not hasattr(pipeline.scheduler[name], "running"):
            fix = "Give it a `running` method, or set `stalls = false` for each webhook."
            yield Check("alerts", "warning", f"{name} does not list running jobs, so no stall is noticed", fix)


def _check_webhook(name: str, webhook: Webhook, deliveries: Deliveries) -> Check:
    subject, test = f"webhook {name}", f"`attribution alerts test {name}`"
    try:
        webhook.url()
        webhook.tls()
    except NotDelivered as error:
        return Check(subject, "failed", str(error))
    states, oldest = deliveries.status(name).states, deliveries.oldest_pending(name)
    if oldest and oldest.error:
        waited = duration(time.time() - oldest.queued)
        summary = f"{plural(states[PENDING], 'alert')} waiting, the oldest for {waited}: {oldest.error}"
        return Check(subject, "failed", summary, f"Try it with {test}; what waits is sent once it answers.")
    if lost := states[REJECTED] + states[EXPIRED]:
        summary = f"{plural(lost, 'alert')} never arrived"
        return Check(subject, "warning", summary, "`attribution alerts list` says why.")
    return Check(subject, "ok", f"{states[SENT]:,} sent, {states[PENDING]:,} waiting; {test} tries it")
