#!/bin/sh
# Saves what a job sees of its node, for `attribution diagnose` to read. It changes nothing, needs no root,
# gives up on a tool that hangs, and always exits 0. In the batch script, with the job's own container options:
#
#   (sleep 300; srun --overlap --mem=0 --ntasks="$SLURM_NNODES" --ntasks-per-node=1 sh capture.sh [FOLDER | -]) &
#
# It writes one file a node to FOLDER (default: captures-JOB), or with - to standard output.
#   CAPTURE_SECONDS  how long to sample for (10)
#   CAPTURE_TIMEOUT  how long to wait for each tool, beyond that (20)
#   CAPTURE_PLACE    host or container, where the guess is wrong
#   CAPTURE_PATH     where to look for tools, in place of PATH
#   CAPTURE_ROOT     the folder that holds the node's /sys and /proc, if that is not /

# shellcheck disable=SC2317  # functions are called through `section`
export LC_ALL=C
PATH=$PATH:/usr/sbin:/sbin
[ -z "${CAPTURE_PATH:-}" ] || PATH=$CAPTURE_PATH
root=${CAPTURE_ROOT:-}

number() { case $1 in '' | 0* | *[!0-9]*) echo "$2" ;; *) echo "$1" ;; esac; }
has() { command -v "$1" >/dev/null 2>&1; }
now() { date -u +%Y-%m-%dT%H:%M:%SZ; }
readable() { if [ -f "$1" ] && [ -r "$1" ]; then echo readable; else echo unreadable; fi; }

seconds=$(number "${CAPTURE_SECONDS:-}" 10)
timeout=$(number "${CAPTURE_TIMEOUT:-}" 20)
node=$(printf %s "${SLURMD_NODENAME:-${NODE_NAME:-$(uname -n)}}" | tr -c 'A-Za-z0-9._-' _)
job=$(printf %s "${SLURM_JOB_ID:-}" | tr -cd 0-9)
folder=${1:-captures${job:+-$job}}

place=host
if [ -n "${ENROOT_PID:-}${APPTAINER_CONTAINER:-}${SINGULARITY_CONTAINER:-}${KUBERNETES_SERVICE_HOST:-}${container:-}" ] ||
    [ -e "$root/.dockerenv" ] || [ -e "$root/run/.containerenv" ] ||
    grep -Eq '^[^ ]+ [^ ]+ [^ ]+ [^ ]*(enroot|pyxis)[^ ]* / |^[^ ]+ [^ ]+ [^ ]+ [^ ]+ / .* - (fuse[.-]*)*overlay' \
        "$root/proc/self/mountinfo" 2>/dev/null; then
    place=container
fi
case ${CAPTURE_PLACE:-} in host | container) place=$CAPTURE_PLACE ;; esac

# Runs a tool with a time limit. One that is stuck in the driver cannot be killed, so it is left running.
bounded() {
    limit=$1
    shift
    rm -f "$scratch/out"
    "$@" >"$scratch/out" 2>&1 </dev/null &
    pid=$!
    deadline=$(($(date +%s) + limit))
    while kill -0 "$pid" 2>/dev/null; do
        if [ "$(date +%s)" -gt "$deadline" ]; then
            kill -9 "$pid" 2>/dev/null
            why="no answer in $limit s"
            return 1
        fi
        sleep 0.1 2>/dev/null || sleep 1
    done
    wait "$pid" && return
    why="exit $?: $(grep . "$scratch/out" | tail -n 1 | cut -c 1-160)"
    return 1
}

missed() {
    printf '### not captured: %s (%s)\n' "$1" "$2"
    [ "$folder" = - ] || printf '%s: not captured: %s (%s)\n' "$node" "$1" "$2" >&2
}

# Runs a tool for at most so many seconds, and prints what it printed.
section() {
    limit=$1
    shift
    if ! has "$1"; then
        missed "$*" "not installed here"
    elif bounded "$limit" "$@"; then
        printf '### %s\n' "$*"
        cat "$scratch/out"
    else
        missed "$*" "$why"
    fi
}

settings() {
    printf '%s\n' "### attribution capture" "node=$node" "job=$job" "date $(now)" "place=$place"
    # In a container, or on Arm, little shows a hypervisor for certain.
    if grep -qw hypervisor "$root/proc/cpuinfo" 2>/dev/null ||
        grep -Eqi 'qemu|kvm|vmware|virtual' "$root/sys/class/dmi/id/sys_vendor" "$root/sys/class/dmi/id/product_name" 2>/dev/null; then
        echo virtual_machine=yes
    elif [ "$place" = host ] && has systemd-detect-virt && [ "$(systemd-detect-virt --vm 2>/dev/null)" = none ]; then
        echo virtual_machine=no
    fi
    # Of the environment, only NCCL's settings are read, and of those none that may hold a secret.
    awk 'BEGIN {
        for (name in ENVIRON)
            if (name ~ /^NCCL_[A-Z0-9_]+$/ && (name == "NCCL_IB_PKEY" || name !~ /TOKEN|SECRET|PASS|KEY|AUTH|CRED/) &&
                ENVIRON[name] !~ /[\n@?]/)
                print name "=" substr(ENVIRON[name], 1, 400)
    }' | sort
    if [ -n "${NCCL_TOPO_FILE:-}" ]; then echo "topology_file=$(readable "$NCCL_TOPO_FILE")"; else echo topology_file=unset; fi
    echo "default_topology_file=$(readable "$root/var/run/nvidia-topologyd/virtualTopology.xml")"
    [ -z "$job" ] || awk '/^Cpus_allowed_list/ { print "job_cpus=" $2 }' "$root/proc/self/status" 2>/dev/null
    # The names of busy system services, with the core that each is on. No arguments, and no one's own processes.
    if has ps && bounded "$timeout" ps -ww -eo psr=,pcpu=,cgroup:512=,comm=; then
        awk '$2 >= 1 && $3 ~ /system\.slice/ && $3 !~ /slurm|job_|kubepods|docker-|libpod|pbs|lsf/ {
            print "service=" $1, $2, $4
        }' "$scratch/out"
    else
        missed "host services" "ps cannot list them here"
    fi
}

counters() {
    printf '%s\n' "### port counters" "date $(now)"
    cat "$scratch/out"
}

read_counters() {
    for port in "$root"/sys/class/infiniband/*/ports/*; do
        grep -Hs . "$port/counters/port_xmit_wait" "$port/hw_counters/np_cnp_sent" "$port/hw_counters/rp_cnp_handled" \
            "$port/hw_counters/packet_seq_err" "$port/hw_counters/local_ack_timeout_err" "$port/hw_counters/roce_adp_retrans"
    done
    for link in "$root"/sys/class/infiniband/*/device/net/*; do
        ethtool -S "${link##*/}" 2>/dev/null |
            awk -v link="${link##*/}" '$1 ~ /^[rt]x_(pause_ctrl_phy|prio[0-7]_pause):$/ { print link "/" $1 $2 }'
    done
}

# Few containers have ibstat, so this prints the same facts from sysfs.
read_ports() {
    for port in "$root"/sys/class/infiniband/*/ports/*; do
        adapter=${port%/ports/*}
        echo "Infiniband device '${adapter##*/}' port ${port##*/} status:"
        printf '\t%s: %s\n' "CA type" "$(cat "$adapter/hca_type")" "System image GUID" "$(cat "$adapter/sys_image_guid")" \
            "sm lid" "$(cat "$port/sm_lid")" state "$(cat "$port/state")" "phys state" "$(cat "$port/phys_state")" \
            rate "$(cat "$port/rate")" link_layer "$(cat "$port/link_layer")"
    done 2>/dev/null
}

profile() {
    if ! has perf; then
        missed perf "not installed here"
    elif bounded $((seconds + timeout)) perf record -a -N -F 99 -o "$scratch/perf.data" -- sleep "$seconds"; then
        section "$timeout" perf report -i "$scratch/perf.data" --stdio --no-children --percent-limit 0.1
    else
        missed perf "it needs root, or kernel.perf_event_paranoid at 0 or below"
    fi
}

capture() {
    settings
    set -- "$root"/sys/class/infiniband/*/ports/*
    if [ -d "$1" ] && bounded "$timeout" read_counters; then counters; else missed "port counters" "no RDMA port shows any"; fi
    # The clock starts after the first reading of the counters, so that the two are the full sample time apart.
    began=$(date +%s)
    why=
    section "$timeout" nvidia-smi -q
    # Where the driver does not answer once, it will not answer again.
    case ${why:-} in
    "no answer"*) missed "nvidia-smi topo and nvlink" "$why" ;;
    *)
        section "$timeout" nvidia-smi topo -m
        section "$timeout" nvidia-smi nvlink --status
        ;;
    esac
    if has ibstat || [ ! -d "$1" ]; then section "$timeout" ibstat; else section "$timeout" read_ports; fi
    section $((seconds + timeout)) turbostat --quiet --interval "$seconds" --num_iterations 1
    profile
    if [ -d "$1" ]; then
        left=$((began + seconds - $(date +%s)))
        [ "$left" -le 0 ] || sleep "$left"
        if bounded "$timeout" read_counters; then counters; fi
    fi
    echo "### end of attribution capture"
}

if ! scratch=$(mktemp -d 2>/dev/null || { mkdir -p -- "$folder" && mktemp -d "$folder/.capture.XXXXXX"; }); then
    echo "$node: nothing captured: neither TMPDIR nor $folder can be written to" >&2
    exit 0
fi
trap 'rm -rf "$scratch"' EXIT
trap '[ -z "${pid:-}" ] || kill "$pid" 2>/dev/null; exit 0' HUP INT TERM PIPE

file=$folder/$node.$place.$(date -u +%Y%m%dT%H%M%SZ).txt
if [ "$folder" = - ]; then
    capture
elif mkdir -p -- "$folder" 2>/dev/null && [ -w "$folder" ]; then
    # Where several tasks of one node run this at once, the first captures for all.
    if (set -C && : >"$file") 2>/dev/null; then
        capture >>"$file"
        echo "$node: saved $file" >&2
    fi
else
    echo "$node: cannot write to $folder, so the capture follows here" >&2
    folder=-
    capture
fi
exit 0
