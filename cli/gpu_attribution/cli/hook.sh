#!/bin/sh
# Attribution's requeue hook, for slurm.conf:  EpilogSlurmctld=/etc/slurm/attribution-hook
# Slurm keeps a job COMPLETING while this runs, so no rerun can empty its log. See docs/how-to/requeue.md.

# Slurm passes no environment but the job's ids. `attribution hook-script` fills these in.
ATTRIBUTION=/opt/attribution/bin/attribution
ATTRIBUTION_CONFIG=/etc/attribution/attribution.toml
SLURM_CONF=
PATH=/usr/local/bin:/usr/bin:/bin
# SlurmUser must own it.
FOLDER=/var/lib/attribution-hook
# Empty: syslog.
LOG=
# In seconds.
DEADLINE=90
PARALLEL=8
DRY_RUN=

export PATH ATTRIBUTION_CONFIG ATTRIBUTION_CACHE_DIR="$FOLDER/cache"
if [ -n "$SLURM_CONF" ]; then export SLURM_CONF; else unset SLURM_CONF; fi
job=$SLURM_JOB_ID
[ -z "$SLURM_ARRAY_TASK_ID" ] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID

report() {
  while IFS= read -r line; do
    if [ -n "$LOG" ]; then
      printf '%s job %s: %s\n' "$(date -u +%FT%TZ)" "$job" "$line" >>"$LOG"
    else
      logger -t attribution-hook -- "job $job: $line"
    fi
  done
}

handle() {
  end=$(($(date +%s) + DEADLINE))
  # One fault can end hundreds of jobs. A job always gets the same slot, so two runs for it take turns.
  slot=$FOLDER/slot-$((SLURM_JOB_ID % PARALLEL))
  (umask 077 && true >>"$slot") || { echo "left alone: cannot write to $FOLDER"; return; }
  exec 9>>"$slot"
  if flock -w "$DEADLINE" 9 && left=$((end - $(date +%s))) && [ "$left" -gt 0 ]; then
    "$ATTRIBUTION" hook --job "$job" --folder "$FOLDER" --deadline "${left}s" ${DRY_RUN:+--dry-run} 9>&-
  else
    echo "left alone: the deadline passed while other jobs were handled"
  fi
}

if [ "$1" = --timed ]; then
  facts=$(squeue --all --noheader --states=all --jobs="$job" --Format='BatchFlag:0|,RestartCnt:0|,Reason:0' | sort -u)
  case $SLURM_JOB_EXIT_CODE:$facts in
    # A success. A lost node and a time limit have exit code 0 too, but leave a restart or a reason.
    '0:1|0|None') ;;
    # Slurm cannot requeue an interactive job.
    *:0'|'*) ;;
    *) handle 2>&1 | report ;;
  esac
# A heterogeneous job is handled once, by its leader.
elif [ "${SLURM_HET_JOB_OFFSET:-0}" = 0 ]; then
  # The command keeps the deadline itself, and then has 15 s to act. This timeout kills whatever still hangs.
  timeout -s KILL "$((DEADLINE + 15))" /bin/sh "$0" --timed </dev/null >/dev/null 2>&1
  [ $? != 137 ] || echo "gave up: still not done 15 s after the deadline" | report
fi
exit 0
