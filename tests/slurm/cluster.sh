#!/bin/sh
# usage: cluster.sh NODES COMMAND...
#
# Runs COMMAND on the login node of a private Slurm cluster, whose nodes host0, host1, ... are the
# hosts of namespaces.sh. Each claims 4 CPUs, and has its own host name and process IDs. The
# configuration, the munge key, the state, the logs, HOME and TMPDIR are in $WEFT_TEST_SLURM, on a
# file system that only the cluster sees. Nothing outlives COMMAND. Exits with 77 if it cannot run.
#
# Within COMMAND, `cluster.sh boot NODE` starts a node again after its processes were killed.
set -eu
PATH=$PATH:/usr/sbin:/sbin
folder=/run/cluster

# usage: await COMMAND...
await() {
    deadline=$(($(date +%s) + 120))
    until "$@" >/dev/null 2>&1; do
        if [ "$(date +%s)" -gt $deadline ]; then
            tail -n 20 $folder/*.log >&2
            echo "The cluster did not start." >&2
            exit 1
        fi
        sleep 0.1
    done
}

# Each node has its own, in a folder of its own: munged rejects a credential that it has seen before.
start_munged() {
    mount -t tmpfs -o mode=755 tmpfs $folder/local
    munged --foreground --key-file $folder/munge.key --socket $folder/local/munge \
        --pid-file $folder/local/munge.pid --seed-file $folder/local/munge.seed 2>>$folder/munged.log &
    await munge --no-input --socket $folder/local/munge
}

boot() {
    ip netns exec "$1" setsid --fork unshare --uts --pid --fork --mount-proc "$0" init "$1" \
        </dev/null >>"$folder/$1.log" 2>&1
}

# Process 1 of a node.
init() {
    hostname "$1"
    mkdir -p "$folder/spool-$1"
    # slurmd insists on a file system here. The machine's cgroups are not the cluster's to change.
    mount -t tmpfs tmpfs /sys/fs/cgroup
    start_munged
    slurmd -D -b
}

all_are_idle() {
    [ "$(sinfo --noheader --format='%D %t')" = "$nodes idle" ]
}

case ${WEFT_TEST_SLURM:+within}-$1 in within-boot | within-init)
    "$@"
    exit
    ;;
esac

# The kernel kills a PID namespace's processes when its process 1 ends.
if [ $$ != 1 ] || [ -z "${WEFT_TEST_NAMESPACES:-}" ]; then
    # slurmstepd calls setgroups, which an unprivileged user namespace forbids.
    if [ "$(id -u)" != 0 ] || ! command -v slurmctld >/dev/null || ! command -v munged >/dev/null; then
        echo "This needs root, slurm-wlm and munge." >&2
        exit 77
    fi
    unset WEFT_TEST_NAMESPACES
    exec "$(dirname "$0")/../support/namespaces.sh" "$1" \
        unshare --pid --uts --kill-child --mount-proc "$0" "$@"
fi

nodes=$1
shift
# Those of a surrounding job would be options to this cluster's commands.
unset $(env | sed -nE 's/^((SLURMD?|SRUN|SBATCH|SALLOC|SCANCEL|SINFO|SQUEUE)_\w+)=.*/\1/p')
export WEFT_TEST_SLURM=$folder SLURM_CONF=$folder/slurm.conf HOME=$folder/home TMPDIR=$folder/tmp
chmod 755 /run # munged refuses a path that others can write to
mkdir -m 755 $folder $folder/local $folder/state "$HOME" "$TMPDIR"
mount -t tmpfs tmpfs /dev/shm

hostname login
{
    echo 127.0.0.1 localhost
    echo 10.77.0.254 login
    for node in $(seq "$nodes"); do echo "10.77.0.$node host$((node - 1))"; done
} >$folder/hosts
mount --bind $folder/hosts /etc/hosts

cat >"$SLURM_CONF" <<EOF
ClusterName=weft
SlurmctldHost=login
SlurmUser=root
# A requeued job waits for its old credential to expire.
AuthInfo=socket=$folder/local/munge,cred_expire=15
TmpFS=$folder/local
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool-%n
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
SlurmdTimeout=20
ReturnToService=2
NodeName=host[0-$((nodes - 1))] CPUs=4
PartitionName=all Nodes=ALL Default=YES
EOF
echo CgroupPlugin=cgroup/v1 >$folder/cgroup.conf

mungekey --create --keyfile $folder/munge.key
start_munged
slurmctld -D >$folder/slurmctld.log 2>&1 &
for node in $(seq 0 $((nodes - 1))); do boot "host$node"; done
await all_are_idle

# Not exec: process 1 must reap orphans.
"$@"
exit
