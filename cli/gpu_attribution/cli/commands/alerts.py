"""`alerts list`, `alerts test` and `alerts retry`."""

import sys
from datetime import datetime
from typing import Annotated, Any

from typer import Argument, Exit, Option

from gpu_attribution.blueprint.features.alerts import commands as alerts
from gpu_attribution.blueprint.features.alerts.webhook import NotDelivered
from gpu_attribution.cli import options
from gpu_attribution.cli.render import terminal
from gpu_attribution.cli.settings import read_settings, start_logging

_OnlyWebhook = Annotated[str | None, Option("--webhook", metavar="NAME", help="Only this webhook's alerts.")]


def list_alerts(
    webhook: _OnlyWebhook = None,
    state: Annotated[str | None, Option(metavar="S", help="pending, sent, rejected, expired or overruled.")] = None,
    limit: Annotated[int, Option(metavar="N", min=1, max=10_000, help="How many to list.")] = 20,
    as_json: options.AsJson = False,
    config: options.ConfigFile = None,
) -> None:
    """List the latest alerts, and how their delivery went."""
    settings = read_settings(config)
    items = alerts.list_alerts(settings, limit, webhook, state)
    if items or as_json:
        terminal.show_result(items, _render_alerts, as_json)
    else:
        print("No alerts." if settings.alerts.webhooks else "No webhook is configured.", file=sys.stderr)


def send_test(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="A webhook; by default all.")] = None,
    config: options.ConfigFile = None,
) -> None:
    """Send a test alert now, bypassing the filters and the queue. Exits 1 if a receiver did not accept it."""
    settings, failed = read_settings(config), False
    for webhook in alerts.select_webhooks(settings, name):
        try:
            alerts.send_test_alert(settings, webhook)
            print(f"{webhook}: delivered")
        except NotDelivered as error:
            print(f"{webhook}: not delivered: {error}")
            failed = True
    raise Exit(int(failed))


def retry(
    ids: Annotated[list[str] | None, Argument(metavar="[ID]...", help="Rejected or expired alerts.")] = None,
    webhook: _OnlyWebhook = None,
    config: options.ConfigFile = None,
) -> None:
    """Send the waiting alerts now, and also the named ones that were given up. Exits 1 if any does not arrive."""
    start_logging()
    settings = read_settings(config)
    results = alerts.retry_alerts(settings, alerts.select_webhooks(settings, webhook), ids)
    for name, result in results.items():
        print(f"{name}: {result.sent:,} sent, {result.waiting:,} waiting")
    raise Exit(int(any(result.failed for result in results.values())))


def _render_alerts(alerts: list[dict[str, Any]]) -> list[terminal.Line]:
    """A row for each alert, and below it the error of its last try."""
    rows, notes = [], []
    for alert in alerts:
        created, delivery = f"{datetime.fromisoformat(alert['created_at']):%m-%d %H:%M}", alert["delivery"]
        rows.append((created, delivery["webhook"], delivery["state"], alert["job_count"], alert["title"]))
        error = f"{alert['id']}, try {delivery['tries']}: {delivery['error']}"
        if delivery["next_try_at"]:
            error += f"; next at {delivery['next_try_at']:%H:%M:%S}"
        notes.append(terminal.note(error, "dim", indent=terminal.LABEL_WIDTH) if delivery["error"] else [])
    return terminal.table(("UTC", "Webhook", "State", ">Jobs", "Alert"), rows, notes)
