"""Every built-in rule and review, in the order in which they run.

A rule sees the rulings of the rules above it, and the last ruling on an event decides its standing. Comments mark the
places where a rule relies on that. Each case of a rule with cases has its own line, because it has its own id and
place. A site's own rules run at the end of their phase.
"""

from gpu_attribution.rules.advice import repairs
from gpu_attribution.rules.correlation import (
    bursts,
    depth,
    downstream,
    handled,
    last_line,
    launches,
    recovery,
    reprints,
    root_cause,
    success,
    teardown,
)
from gpu_attribution.rules.correlation.scope import attempt, clocks, neighbours
from gpu_attribution.rules.domains import hangs, kubernetes, megatron, metrics, mismatches, nvlink
from gpu_attribution.rules.domains.dumps import rules as dumps
from gpu_attribution.rules.findings import ending, goodput, history, racks, stalls
from gpu_attribution.rules.findings.hardware import causes as captures
from gpu_attribution.rules.findings.hardware import gpus, host_cpu, network
from gpu_attribution.rules.findings.hung_job import rules as hung_job
from gpu_attribution.rules.findings.speed import (
    equipment,
    nccl_settings,
    performance,
    regression,
    stragglers,
    transports,
)

RULES = (
    # SCOPE: is the event this attempt's, on its nodes, GPUs and processes?
    # The first two add events, which the rest of the phase must see.
    dumps.waits_in_the_dumps,
    attempt.scheduler_record,
    attempt.outside_the_window,
    # After outside_the_window: the first rule that dismisses a fault words its finding.
    attempt.taken_out_after_the_job,
    attempt.far_from_the_jobs_log,
    attempt.left_by_an_earlier_attempt,
    attempt.outside_the_allocation,
    attempt.undated_evidence,
    clocks.clock_is_off,
    clocks.date_cannot_be_read,
    clocks.older_than_the_job,
    clocks.booted_before_the_job,
    clocks.long_after_the_last_step,
    clocks.window_cannot_be_read,
    neighbours.names_another_job,
    kubernetes.names_another_pod,
    neighbours.another_program,
    neighbours.another_gpu,
    neighbours.another_process,
    kubernetes.printed_by_a_pod,
    kubernetes.while_no_pod_was_there,
    metrics.moved_outside_the_job,
    # RECOVERY: did the job survive the event, or only print it?
    # First, because it finds the launches by their endings, which the other rules may dismiss.
    launches.earlier_launch,
    handled.handled_errors,
    recovery.survived_errors,
    recovery.cleared_faults,
    recovery.port_was_never_up,
    recovery.long_before_the_failure,
    recovery.an_earlier_program,
    kubernetes.node_came_back,
    kubernetes.pods_were_restarted,
    success.job_succeeded,
    reprints.ended_another_run,
    reprints.raised_by_the_program,
    reprints.job_ended_another_way,
    recovery.unclear_wording,
    # TEARDOWN: did the event follow a kill, or a failure that was already under way?
    teardown.another_process_before_a_kill,
    kubernetes.out_of_memory_while_stopping,
    teardown.step_cancelled_by_srun,
    teardown.after_the_kill,
    teardown.after_the_launcher_gave_up,
    teardown.after_the_stall_began,
    metrics.metric_repeats_a_log,
    # BURSTS: which Xid leads an incident, and at which end of a link is the fault?
    metrics.moved_at_another_time,
    bursts.xid_bursts,
    bursts.one_unit_keeps_faulting,
    nvlink.switch_tray,
    nvlink.nvlink_origin,
    history.one_gpu_fails_different_users,
    # DOWNSTREAM: who only reports the failure, and who is being waited for?
    downstream.rank_ended_by_itself,
    hangs.kernel_gave_up_waiting,
    mismatches.ranks_made_different_calls,
    downstream.error_of_a_waiting_rank,
    # After the rules above: silence counts only if none of them has shown where the failure began.
    hangs.rank_that_did_not_wait,
    megatron.rerun_was_bad_too,
    megatron.where_the_bad_result_was_computed,
    # After where_the_bad_result_was_computed, whose derived faults become leads here.
    megatron.nodes_whose_rerun_differed,
    # After the rules that give a consequence a more specific reason.
    downstream.never_a_cause,
    downstream.harmless_lines,
    downstream.reachable_before,
    downstream.named_peer,
    captures.fault_in_a_capture,
    # DEPTH: which fault can physically produce which error?
    metrics.logs_outrank_metrics,
    # After logs_outrank_metrics, which must compare the metrics while they are still weak.
    metrics.moved_at_the_failure,
    nvlink.fabric_outranks_symptoms,
    depth.fault_beneath_the_awaited,
    depth.nothing_followed_from_it,
    depth.explained_by_a_deeper_fault,
    racks.rack_echoes,
    # ORDER: which candidate came first, and which ranks and nodes does it blame?
    root_cause.coincident_in_another_zone,
    nvlink.nvlink_error_of_a_domain,
    root_cause.nothing_beneath_was_read,
    root_cause.stalled_before_the_kill,
    # After stalled_before_the_kill, which decides between a kill and a fault.
    # The rules below this one work on the root cause that it leaves.
    root_cause.earliest_fault,
    root_cause.lost_before_the_job,
    # After lost_before_the_job, which may know why the program gave up.
    last_line.exited_after_its_last_line,
    root_cause.fault_of_something_shared,
    kubernetes.node_left_for_no_fault_of_its_own,
    root_cause.ranks_on_the_faulty_node,
    root_cause.ranks_of_the_error,
    # After ranks_of_the_error, which may find the node.
    kubernetes.node_behind_a_pod,
    root_cause.line_of_a_shared_log,
    root_cause.mentioned_fault,
    # After the rules that choose the root cause: it acts only if they found none, so that it changes no node's blame.
    hung_job.rank_that_stands_still,
    stalls.stopped_making_progress,
)

# Each review is given the diagnosis that the one before it returned. Findings are shown in this order.
REVIEWS = (
    dumps.incomplete_dumps,
    stalls.progress_so_far,
    ending.log_stops,
    ending.environment_never_set_up,
    captures.capture_told_once,
    equipment.gpu_model_from_captures,
    gpus.gpu_throttled,
    gpus.gpu_needs_service,
    gpus.nvlink_degraded,
    gpus.gpu_far_from_nic,
    network.ib_port_down,
    network.fabric_congestion,
    host_cpu.smmu_command_queue,
    host_cpu.cpu_idle_states,
    performance.measure_performance,
    transports.socket_fallback,
    transports.gpudirect_off,
    transports.shared_memory_despite_nvlink,
    transports.nvlink_unused_in_rack,
    nccl_settings.topology_file_missing,
    stragglers.straggler_by_steps,
    stragglers.straggler_by_megatron,
    stragglers.straggler_by_nccl_tests,
    regression.step_time_regression,
    nccl_settings.too_few_queue_pairs,
    goodput.useful_work,
    history.device_events,
    history.earlier_errors_of_the_gpu,
    history.node_with_a_record,
    racks.nvlink_domains,
    racks.scattered_job,
    racks.blast_radius,
    repairs.too_many_to_drain,
    repairs.way_back_into_service,
)
