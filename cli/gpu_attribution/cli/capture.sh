#!/bin/sh
# Saves what a job sees of its node, for `attribution diagnose` to read. It changes nothing, needs no root,
# gives up on a tool that hangs, and always exits 0. In the batch script, with the job's own container options:
#
#   (sleep 300; srun --overlap --mem=0 --ntasks="$SLURM_NNODES" --ntasks-per-node=1 sh capture.sh [FOLDER | -]) &
#
# For a job that hangs, from a login node:
#
#   srun --jobid=JOB --overlap --mem=0 --nodes=NODES --ntasks-per-node=1 sh capture.sh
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
    # NCCL's RAS report names nodes by address.
    if has ncclras && has hostname; then echo "addresses=$(hostname -I 2>/dev/null)"; fi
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

# Prints the pid, parent and rank of the job's Python processes; outside a Slurm job, of the user's own.
# Of their environment, only the job's id and the rank are used, and only if they are numbers.
read_ranks() {
    user=$(awk '/^Uid:/ { print $2 }' "$root/proc/self/status")
    grep -lsE '/(lib)?python[0-9.]*[a-z]?(\.so[0-9.]*)?( \(deleted\))?$' "$root"/proc/[0-9]*/maps | while read -r maps; do
        process=${maps%/maps}
        tr '\n\000' ' \n' <"$process/environ" | awk -F '[=\t]' -v pid="${process##*/}" -v job="$job" -v user="$user" '
            FILENAME ~ /status$/ { status[$1] = $2; next }
            /^[A-Z_]+=[0-9]+$/ { value[$1] = $2 }
            END {
                if (job == "" ? status["Uid:"] != user : value["SLURM_JOB_ID"] != job) exit
                count = split("RANK OMPI_COMM_WORLD_RANK PMIX_RANK PMI_RANK SLURM_PROCID", names, " ")
                for (level = 1; level <= count; level++)
                    if (names[level] in value) {
                        rank = value[names[level]]
                        if (level == 1 && "LOCAL_RANK" in value) level = 0
                        print level, pid, status["PPid:"] + 0, rank, value["SLURM_JOB_ID"]
                        exit
                    }
            }' "$process/status" -
    done 2>/dev/null | sort -k 1,1n -k 2,2n | awk '
        # A launcher has a number of its own, so only the processes with the most specific variable count.
        NR == 1 { level = $1; job = $5 }
        $5 != job { several = 1 }
        $1 == level && NR <= 256 { found = found $2 " " $3 " " $4 "\n" }
        END { if (several) { print "several jobs run here; set SLURM_JOB_ID"; exit 1 } printf "%s", found }'
}

stacks() {
    if ! has py-spy; then
        missed py-spy "not installed here"
    elif ! bounded "$timeout" read_ranks; then
        missed py-spy "$why"
    elif [ ! -s "$scratch/out" ]; then
        missed py-spy "no Python process of the job is visible here"
    else
        cat "$scratch/out" >"$scratch/ranks"
        stop=$(($(date +%s) + 3 * timeout))
        while read -r process parent rank; do
            if [ "$(date +%s)" -gt "$stop" ]; then
                missed "py-spy from pid $process on" "out of time"
                break
            # With --nonblocking, py-spy does not pause the process.
            elif bounded "$timeout" py-spy dump --nonblocking --pid "$process"; then
                echo "### py-spy dump: pid $process, parent $parent, rank $rank, at $(now)"
                # The command line above the version is left out, because it may hold a secret.
                awk 'shown; !shown && /^Python v[0-9]/ { shown = 1; print $1, $2 }' "$scratch/out"
            else
                missed "py-spy of rank $rank" "$why"
            fi
        done <"$scratch/ranks"
    fi
}

# One report covers the whole job, so only two nodes ask: the process that would answer on one may be the stuck one.
ras() {
    case ${SLURM_NODEID:-0} in 0 | 1) ;; *) return ;; esac
    set -- ncclras -v
    case ${NCCL_RAS_ADDR:-} in
    *:*) set -- "$@" -h "$(printf %s "${NCCL_RAS_ADDR%:*}" | tr -d '[]')" -p "${NCCL_RAS_ADDR##*:}" ;;
    esac
    if ! has ncclras; then
        missed ncclras "not installed here"
    elif bounded "$timeout" "$@"; then
        echo "### ncclras at $(now)"
        cat "$scratch/out"
    else
        missed ncclras "$why"
    fi
}

capture() {
    settings
    stacks
    ras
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
    # A second sample shows what the ports counted meanwhile, and whether the ranks moved.
    if [ -d "$1" ] || [ -s "$scratch/ranks" ] || has ncclras; then
        left=$((began + seconds - $(date +%s)))
        [ "$left" -le 0 ] || sleep "$left"
    fi
    if [ -d "$1" ] && bounded "$timeout" read_counters; then counters; fi
    if [ -s "$scratch/ranks" ]; then stacks; fi
    if has ncclras; then ras; fi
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
