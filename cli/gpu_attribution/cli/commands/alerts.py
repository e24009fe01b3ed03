"""`alerts list`, `alerts test` and `alerts retry`."""

import sys
from datetime import datetime
from typing import Annotated, Any

import typer

from gpu_attribution.blueprint.features.alerts import commands as alerts
from gpu_attribution.blueprint.features.alerts.webhook import NotDelivered
from gpu_attribution.cli import options
from gpu_attribution.cli.render import terminal
from gpu_attribution.cli.settings import read_settings, start_logging

_OnlyWebhook = Annotated[str | None, typer.Option("--webhook", metavar="NAME", help="Only this webhook's alerts.")]


def list_alerts(
    webhook: _OnlyWebhook = None,
    state: Annotated[
        str | None, typer.Option(metavar="S", help="pending, sent, rejected, expired or overruled.")
    ] = None,
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=10_000, help="How many to list.")] = 20,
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
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="A webhook; by default all.")] = None,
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
    raise typer.Exit(int(failed))


def retry(
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="Rejected or expired alerts.")] = None,
    webhook: _OnlyWebhook = None,
    config: options.ConfigFile = None,
) -> None:
    """Send the waiting alerts now, and also the named ones that were given up. Exits 1 if any does not arrive."""
    start_logging()
    settings = read_settings(config)
    names = alerts.select_webhooks(settings, webhook)
    results = alerts.retry_alerts(settings, names, ids)
    for name, result in results.items():
        print(f"{name}: {result.sent:,} sent, {result.waiting:,} waiting")
    raise typer.Exit(int(any(result.failed for result in results.values())))


def _render_alerts(alerts: list[dict[str, Any]]) -> list[terminal.Line]:
    """A row for each alert, and below it the error of its last try."""
    rows = []
    for alert in alerts:
        created, delivery = datetime.fromisoformat(alert["created_at"]), alert["delivery"]
        rows.append(
            (f"{created:%m-%d %H:%M}", delivery["webhook"], delivery["state"], alert["job_count"], alert["title"])
        )
    header, *table_rows = terminal.table(("UTC", "Webhook", "State", ">Jobs", "Alert"), rows)
    lines = [header]
    for row, alert in zip(table_rows, alerts, strict=True):
        lines.append(row)
        delivery = alert["delivery"]
        if delivery["error"]:
            text = f"{alert['id']}, try {delivery['tries']}: {delivery['error']}"
            if delivery["next_try_at"]:
                text += f"; next at {delivery['next_try_at']:%H:%M:%S}"
            lines += terminal.note(text, "dim", indent=terminal.LABEL_WIDTH)
    return lines
