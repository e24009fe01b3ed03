"""Prints one job's diagnosis, as a report or as JSON."""

from gpu_attribution.cli import diagnosis_sources


def show(result: diagnosis_sources.Result, as_json: bool, explain: bool) -> None:
    from gpu_attribution.cli.render import corrections, report, terminal
    from gpu_attribution.engine.conclude import explanation
    from gpu_attribution.engine.model.diagnosis import to_json
    from gpu_attribution.engine.text.wording import printable

    events = explanation.explain(result.timeline) if explain and result.timeline else None
    if as_json:
        print(to_json(result.more | vars(result.diagnosis) | ({} if events is None else {"events": events})))
        return
    width = terminal.width()
    reason, advice = result.more.get("provisional_reason"), result.more.get("current_advice", ())
    lines = report.render(result.diagnosis, result.causes, width, reason, advice)
    lines += corrections.beside_a_diagnosis(result.more, width)
    if url := result.more.get("url"):
        lines = [*lines, [("Page         ", "bold"), (printable(url), "")]]
    terminal.show(lines if events is None else [*lines, *report.render_explanation(events, width)])
