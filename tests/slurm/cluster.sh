#!/usr/bin/env bash
# A real, throw-away 4-node Slurm cluster on one machine. Needs root.
#   eval "$(cluster.sh up DIR)"  ...  cluster.sh down DIR
# apt: slurm-wlm munge iproute2. There is no accounting, as on many small clusters.
# Knobs: GRACE, KILLWAIT (seconds), EXTRA_CONF (slurm.conf lines), FIRST_NODES and LAST_NODES (Gres and Features of
# two nodes each), REVEAL (folders, one a line, that other users must reach although they lie in a private one such as
# root's home).
# srun and torch listen on every interface, so all of it lives in a private
# network namespace; the wrappers in DIR/bin take the Slurm clients there.
set -euo pipefail
[[ $# == 2 ]] || { echo "usage: $0 up|down DIR" >&2; exit 2; }
D=$(realpath -m "$2")
export SLURM_CONF=$D/slurm.conf
: "${FIRST_NODES:=Gres=gpu:2}" "${LAST_NODES:=Gres=gpu:2}"

await() {
  local end=$((SECONDS + 60))
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < end)) || { echo "timed out: $* (see $D/log)" >&2; return 1; }
    sleep 0.2
  done
}
start() { # NAME COMMAND...: run in the background, remember the pid
  setsid "${@:2}" </dev/null >>"$D/log/$1.log" 2>&1 &
  echo $! >"$D/pid/$1"
}
gone() { ! grep -qzxF "SLURM_CONF=$SLURM_CONF" "/proc/$1/environ" 2>/dev/null; }
reveal() { # only in the cluster's own mount namespace: an open folder covers the private one
  local path above hidden=() closed=() i
  while read -r path; do
    above=$path
    while above=$(dirname "$above") && [[ $above != / && $above != . ]]; do
      if [[ -z $(find "$above" -maxdepth 0 -perm -o+x) ]]; then hidden+=("$path") closed+=("$above"); fi
    done
  done <<<"$REVEAL"
  for i in "${!hidden[@]}"; do mkdir -p "$D/kept/$i" && mount --rbind "${hidden[i]}" "$D/kept/$i"; done
  for above in "${closed[@]}"; do [[ ! -d $above ]] || mount -t tmpfs -o mode=755 open "$above"; done
  for i in "${!hidden[@]}"; do mkdir -p "${hidden[i]}" && mount --rbind "$D/kept/$i" "${hidden[i]}"; done
}
all_idle() { [[ $("$D/bin/sinfo" -h -p cpu -o '%D %t') == '4 idle' ]]; }

up() {
  [[ ! -e $D/pid ]] || { echo "$D is in use: run down first" >&2; exit 1; }
  mkdir -p "$D"/{bin,dev,log,pid,run,state,spool}
  trap 'echo "start-up failed, see $D/log" >&2; down' EXIT
  start net unshare --net --mount sleep infinity
  local ns c i
  ns=/proc/$(<"$D/pid/net")/ns/net
  await test ! "$ns" -ef /proc/self/ns/net
  local in=(nsenter "--net=$ns")
  local view=("${in[@]}" "--mount=${ns%net}mnt")
  await grep -qx sleep "${ns%ns/net}comm"
  D=$D REVEAL=${REVEAL:-} "${view[@]}" bash -euc "$(declare -f reveal); reveal"
  "${in[@]}" ip link set lo up
  "${in[@]}" ip addr add 127.0.0.2/8 dev lo # getaddrinfo wants more than 127.0.0.1
  for c in sacct sacctmgr sbatch scancel scontrol sinfo squeue srun sshare; do
    # SLURM_CONF again: Snakemake and submitit's clean_env() drop every SLURM_* variable.
    printf '#!/bin/sh\nexport SLURM_CONF=%q\nexec %s /usr/bin/%s "$@"\n' \
      "$SLURM_CONF" "${in[*]}" "$c" >"$D/bin/$c"
    chmod +x "$D/bin/$c"
  done
  (umask 077 && head -c 128 /dev/urandom >"$D/munge.key")
  start munged "${in[@]}" munged -F -f --key-file="$D/munge.key" --socket="$D/run/munge" \
    --pid-file="$D/run/munged.pid" --seed-file="$D/run/munge.seed"
  await test -S "$D/run/munge"


  cat >"$SLURM_CONF" <<CONF
ClusterName=local
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
# A requeued job may start again only after cred_expire + 1 s (default 120).
AuthInfo=socket=$D/run/munge,cred_expire=${CRED_EXPIRE:-5}
StateSaveLocation=$D/state
SlurmdSpoolDir=$D/spool/%n
SlurmctldPidFile=$D/run/slurmctld.pid
SlurmdPidFile=$D/run/%n.pid
SlurmdLogFile=$D/log/%n.steps.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=500
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=${KILLWAIT:-10}
ReturnToService=2
GresTypes=gpu
${EXTRA_CONF:-}
NodeName=n[1-2] NodeAddr=127.0.0.[11-12] Port=[7001-7002] CPUs=4 RealMemory=16000 $FIRST_NODES
NodeName=n[3-4] NodeAddr=127.0.0.[13-14] Port=[7003-7004] CPUs=4 RealMemory=16000 $LAST_NODES
PartitionName=DEFAULT Nodes=n[1-4] MaxTime=INFINITE
PartitionName=cpu Default=YES PreemptMode=OFF
PartitionName=gpu GraceTime=${GRACE:-10}
PartitionName=urgent PriorityTier=10 PreemptMode=OFF
CONF
  # Plain files are accepted but leave CUDA_VISIBLE_DEVICES unset: clone null and zero.
  [[ -e $D/dev/gpu0 ]] || { mknod "$D/dev/gpu0" c 1 3 && mknod "$D/dev/gpu1" c 1 5; }
  printf '%s\n' "n[1-2] $FIRST_NODES" "n[3-4] $LAST_NODES" |
    sed -E "s|gpu:([a-z]\w*):|gpu Type=\1:|; s|Gres=([^:]*):.*|Name=\1 File=$D/dev/gpu[0-1] Flags=nvidia_gpu_env|; s|^|NodeName=|" \
      >"$D/gres.conf"
  { cat /etc/hosts; for i in 1 2 3 4; do echo "127.0.0.1$i n$i"; done; } >"$D/hosts"

  printf '#!/bin/sh\nexec %s env -C "$PWD" "$@"\n' "${view[*]}" >"$D/bin/inside"
  chmod +x "$D/bin/inside"

  start slurmctld "${in[@]}" slurmctld -D -c -i
  await "$D/bin/sinfo"
  for i in 1 2 3 4; do # own hostname and /etc/hosts, so that MASTER_ADDR=n1 resolves
    start "n$i" "${view[@]}" unshare --uts --mount sh -c \
      "hostname n$i && mount --bind '$D/hosts' /etc/hosts && exec slurmd -D -c -N n$i"
  done
  await all_idle
  trap - EXIT
  printf "export SLURM_CONF=%q PATH=%q:\"\$PATH\"\n" "$SLURM_CONF" "$D/bin"
}

sweep() { # jobs outlive their slurmd; they are still in our namespace
  local p
  [[ ! /proc/$1/ns/net -ef /proc/self/ns/net ]] || return 0
  for p in /proc/[0-9]*; do
    if [[ $p != "/proc/$1" && $p/ns/net -ef /proc/$1/ns/net ]]; then kill -KILL "${p#/proc/}" || true; fi
  done
}

down() {
  local name pid
  for name in n{1..4} slurmctld munged net; do
    [[ -e $D/pid/$name ]] || continue
    pid=$(<"$D/pid/$name")
    if [[ $name == net ]] && ! gone "$pid"; then sweep "$pid"; fi
    gone "$pid" || { kill "$pid" && await gone "$pid"; } || kill -KILL "$pid" || true
  done
  rm -rf "${D:?}"/{pid,bin}
}

case $1 in
  up) up ;;
  down) down ;;
  *) echo "usage: $0 up|down DIR" >&2; exit 2 ;;
esac
