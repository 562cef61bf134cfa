#!/usr/bin/env bash
# Show on a one-node Slurm that slurm-submit.sh and --use-plugin equal a local run, also after a cancelled job.
# Run as root, with mssmplus on the PATH and Debian's slurmctld, slurmd, slurm-client and iproute2.
set -euo pipefail
# This Slurm has no authentication, so it gets a network of its own. Its processes end with their namespace.
[[ $$ == 1 ]] || exec unshare --net --pid --mount-proc --fork --kill-child "$0"
deploy=$(dirname "$(realpath "$0")")
cd "$(mktemp -d)"
trap 'if (($?)); then echo "Failed. The files are in $PWD."; else rm -rf "$PWD"; fi' EXIT

start_slurm() {
  ip link set lo up
  ip addr add 127.0.0.2/8 dev lo # Slurm resolves no name on a machine that has only 127.0.0.1
  mkdir state spool
  export SLURM_CONF=$PWD/slurm.conf
  printf '%s\n' ClusterName=check "SlurmctldHost=$(hostname -s)(127.0.0.1)" SlurmUser=root \
    AuthType=auth/none CredType=cred/none ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none \
    SelectType=select/cons_tres SelectTypeParameters=CR_CPU SlurmdParameters=config_overrides \
    SchedulerParameters=batch_sched_delay=0 "StateSaveLocation=$PWD/state" "SlurmdSpoolDir=$PWD/spool" \
    "SlurmctldPidFile=$PWD/slurmctld.pid" "SlurmdPidFile=$PWD/slurmd.pid" \
    "NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=2 RealMemory=64000" \
    "PartitionName=all Nodes=ALL Default=YES State=UP" >slurm.conf
  slurmctld -D &>slurmctld.log &
  slurmd -D &>slurmd.log &
  await node_is_idle
}
await() {
  for _ in {1..3000}; do
    "$@" && return
    sleep 0.3
  done
  echo "Gave up waiting for: $*" && false
}
node_is_idle() { [[ $(sinfo -h -o %t 2>/dev/null) == idle ]]; }
queue_is_empty() { [[ ! $(squeue -h) ]]; }
has_waiting_jobs() { [[ $(squeue -h -t pending) ]]; }
has_begun() { compgen -G "$1" >/dev/null; }
# The report holds its date, and a hidden receipt holds the report's size.
equals_local() { diff -rq -x work -x '.*' -x report.html local "$1" && echo "OK: $1 equals the local run."; }

start_slurm
mssmplus-demo bids --people 24 >/dev/null
printf '[networks]\nepochs = 2\n' >quick.toml
# Sums depend on the number of threads in their last digits, so every run has one.
participant=(--space fsaverage5 --nprocs 1)
group=(--nprocs 1 --features mssmplus --folds 2 --permutations 199 --config "$PWD/quick.toml")
mssmplus bids local participant "${participant[@]}"
mssmplus bids local group "${group[@]}"

submit_array() {
  PER_TASK=12 GROUP_SBATCH=--cpus-per-task=1 "$deploy/slurm-submit.sh" bids array "${participant[@]}" -- "${group[@]}"
}
read -r array _ < <(submit_array)
people=(bids/sub-*)
await has_begun "array/${people[0]#bids/}/anat"
scancel "${array}_0"
await queue_is_empty
[[ ! -e array/${people[11]#bids/}/anat && ! -e array/group ]] # the task was cut short, and took the group job along
submit_array
await queue_is_empty
equals_local array

printf 'plugin: SLURM\n' >slurm.yml # each step of the participant level asks for what it needs
mssmplus bids plugin participant "${participant[@]}" --use-plugin slurm.yml 2>cancelled.log &
await has_waiting_jobs
scancel "$(squeue -h -t pending -o %i | tail -n 1)"
wait $! && echo "The cancelled job went unnoticed." && false
grep "Was it cancelled" cancelled.log
mssmplus bids plugin participant "${participant[@]}" --use-plugin slurm.yml
printf 'plugin_args: {sbatch_args: --cpus-per-task=1 --mem=4G}\n' >>slurm.yml
mssmplus bids plugin group "${group[@]}" --use-plugin slurm.yml
equals_local plugin
