"""Sends one webhook its alerts in order, with exponential backoff after failures."""

import json
import logging
import math
import time
from collections.abc import Mapping

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.features.advice.current import current_advice
from gpu_attribution.blueprint.features.advice.node_state import COMMAND_WAIT_SECONDS
from gpu_attribution.blueprint.features.alerts.content import MAX_LISTED, Content, with_links
from gpu_attribution.blueprint.features.alerts.incidents import STALL, rebuild_after_correction
from gpu_attribution.blueprint.features.alerts.webhook import NotDelivered, Webhook
from gpu_attribution.blueprint.store.alerts import PENDING, REJECTED, SENT, Alert, Deliveries
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.engine.model.definitions import Cause
from gpu_attribution.engine.model.diagnosis import to_json
from gpu_attribution.engine.text.wording import duration, plural

_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 5, 300
# After this many failed tries, the alert itself may be the problem, so a later one is tried.
_MAX_TRIES_IN_ORDER = 3

log = logging.getLogger(__name__)


class AlertSender:
    """Delivers one webhook's pending alerts. The caller holds the webhook's lock."""

    def __init__(self, config: Config, database: Database, name: str, causes: Mapping[str, Cause]) -> None:
        self._config, self._database, self._name, self._causes = config, database, name, causes
        self._deliveries, self._diagnoses = Deliveries(database), Diagnoses(database)
        self._webhook = Webhook(config.alerts.webhooks[name])

    def run(self) -> None:
        oldest = int(time.time() - self._config.alerts.give_up_after.total_seconds())
        if expired := self._deliveries.expire(self._name, oldest):
            log.error("webhook %s: gave up on %s (alerts.give_up_after)", self._name, plural(expired, "alert"))
        failures, _ = self._deliveries.backoff(self._name)
        while alert := self._deliveries.oldest_pending(self._name):
            failure = self._try(alert)
            if failure and not failure.down and alert.tries + 1 >= _MAX_TRIES_IN_ORDER:
                failure = self._try_another(alert, failure)
            if failure:
                backoff = min(_MIN_BACKOFF_SECONDS * 2 ** min(failures, 16), _MAX_BACKOFF_SECONDS)
                wait = max(failure.retry_after, backoff)
                self._deliveries.set_backoff(self._name, failures + 1, math.ceil(time.time() + wait))
                log.warning("webhook %s failed, and is tried again in %s: %s", self._name, duration(wait), failure)
                return
            if failures:
                failures = 0
                self._deliveries.set_backoff(self._name, 0, 0)

    def _try_another(self, stuck: Alert, failure: NotDelivered) -> NotDelivered | None:
        """If the receiver takes another alert and then refuses the stuck one again, the stuck one is set aside."""
        other = self._deliveries.least_tried(stuck)
        if other is None:
            return failure
        if self._corrected_content(other) is None:
            self._deliveries.mark_overruled(other)
            return failure
        return self._try(other, skip_if_rejected=False) or self._try(stuck, is_last_try=True)

    def _try(self, alert: Alert, *, is_last_try: bool = False, skip_if_rejected: bool = True) -> NotDelivered | None:
        """Returns the failure. None if the alert was sent or overruled, or is skipped as rejected for good."""
        if (content := self._corrected_content(alert)) is None:
            self._deliveries.mark_overruled(alert)
            log.info("webhook %s is not sent alert %s, as an operator has overruled it", self._name, alert.uid)
            return None
        try:
            self._webhook.post(self._with_current_advice(alert, content))
        except NotDelivered as failure:
            rejected = failure.rejected or (is_last_try and not failure.down)
            self._deliveries.record_try(alert, REJECTED if rejected else PENDING, str(failure))
            if rejected:
                log.error("webhook %s rejected alert %s, which is set aside: %s", self._name, alert.uid, failure)
            return None if rejected and skip_if_rejected else failure
        self._deliveries.record_try(alert, SENT, None)
        log.info("alerted %s: %s", self._name, content["title"])
        return None

    def _corrected_content(self, alert: Alert) -> Content | None:
        """The alert after any corrections that were made while it waited. None if they overrule all of it."""
        first = self._diagnoses.get(int(alert.content["diagnosis"]["id"]))
        if not (first and first.overruled) or alert.content["kind"] == STALL:
            return alert.content
        jobs = filter(None, (self._diagnoses.get(each) for _, each in self._deliveries.jobs(alert)))
        return rebuild_after_correction(alert.content, jobs, self._causes)

    def _with_current_advice(self, alert: Alert, content: Content) -> Content:
        """By the time an alert arrives, its node may have been drained or repaired, or be one of too many."""
        nodes, advice = content["nodes"], []
        if nodes and (record := self._diagnoses.get(int(content["diagnosis"]["id"]))):
            advice = current_advice(self._database, self._config, record.diagnosis, COMMAND_WAIT_SECONDS)
            advice = [each for each in advice if each.node in nodes]
        content = with_links(content, self._deliveries.jobs(alert), self._config)
        return content | {"current_advice": json.loads(to_json(advice[:MAX_LISTED]))}
