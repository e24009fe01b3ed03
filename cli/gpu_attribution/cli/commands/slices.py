"""`plan slices`."""

from typing import Annotated

from typer import Option

from gpu_attribution.blueprint.fleet.racks.slices import SlicePlan, plan_slices, rack_sizes
from gpu_attribution.cli import options
from gpu_attribution.cli.render.terminal import Line, note, show_result, table
from gpu_attribution.engine.text.wording import plural

_BASIS_WORDS = {"given": "", "measured": ", as measured", "assumed": " (assumed: the store has no node events)"}
_BAR_WIDTH = 40


def slices(
    racks: Annotated[int | None, Option(min=1, max=10**6, metavar="R", help="By default the fleet's.")] = None,
    nodes_per_rack: Annotated[int | None, Option(min=1, metavar="N", help="By default the fleet's.")] = None,
    unavailable: Annotated[
        float | None, Option(metavar="SHARE", help="Of node time, such as 0.02; by default as measured.")
    ] = None,
    cluster: options.OnlyCluster = None,
    as_json: options.AsJson = False,
    config: options.ConfigFile = None,
) -> None:
    """Show how many nodes each slice size leaves usable."""
    if racks and nodes_per_rack and unavailable is not None:
        plan = plan_slices(rack_sizes(None, racks, nodes_per_rack), unavailable)
    else:  # only this case needs the configuration and the store, which are slow to import
        from gpu_attribution.blueprint.runtime.deployment import Deployment
        from gpu_attribution.blueprint.views.racks import RackViews
        from gpu_attribution.cli.settings import read_settings

        views = RackViews(Deployment(read_settings(config)), cluster, for_command=True)
        plan = views.plan_slices(racks, nodes_per_rack, unavailable)
    show_result(plan, _render_slices, as_json)


def _render_slices(plan: SlicePlan) -> list[Line]:
    title = f"{plural(plan.racks, 'rack')}, {plural(plan.nodes, 'node')}, {plan.unavailable:.2%} unavailable"
    rows = [
        (each.size, f"{each.usable_nodes:,.1f}", f"{each.share:.1%}", "#" * round(_BAR_WIDTH * each.share))
        for each in plan.slices
    ]
    best, whole = plan.slices[plan.best_large_size - 1], plan.slices[-1]
    advice = f"Of the even sizes above half a rack, {best.size} leaves the most nodes usable"
    if best is not whole:
        advice += f": {best.usable_nodes:,.0f}, against {whole.usable_nodes:,.0f} for whole racks"
    return [
        *note(title + _BASIS_WORDS[plan.unavailable_basis], "bold"),
        *table([">Slice", ">Usable nodes", ">Share", ""], rows),
        [],
        *note(f"{advice}. This assumes a full queue, and nodes that fail independently."),
    ]
