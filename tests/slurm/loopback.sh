#!/usr/bin/env bash
# Runs a command beside a three-node SLURM on loopback, with its own config, key and sockets.
# Needs root with CAP_SYS_ADMIN, and Debian's slurmctld, slurmd, slurm-client and munge.
set -euo pipefail

home=$(mktemp -d)
chmod 755 "$home"
mkdir -p "$home"/state "$home"/spool/node{1,2,3}

# Jobs go first: their steps outlive a controller that stops before they have reported to it.
stop() {
  scancel --me --signal=KILL --full 2>/dev/null || true
  scancel --me 2>/dev/null || true
  for _ in $(seq 30); do
    [ -n "$(squeue --noheader 2>/dev/null)" ] || break
    sleep 1
  done
  kill -KILL $(cat "$home"/*.namespace) 2>/dev/null || true
  kill $(jobs -p) 2>/dev/null || true
  wait
  rm -rf "$home"
}

export SLURM_CONF=$home/slurm.conf PATHAL_TEST_SLURM=1
cat >"$SLURM_CONF" <<CONF
ClusterName=loopback
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$home/munge.socket,cred_expire=5
KillWait=1
SlurmdTimeout=9
ReturnToService=2
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool/%n
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,requeue_delay=1
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=DEFAULT CPUs=3 RealMemory=32768
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=16818 Gres=gpu:a100:1
NodeName=node2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=16819
NodeName=node3 NodeHostname=localhost NodeAddr=127.0.0.1 Port=16820
PartitionName=all Nodes=node[1-3] Default=YES
CONF
trap stop EXIT

# An empty file stands for a GPU, which SLURM can reserve and torch cannot use.
touch "$home/gpu0"
echo "NodeName=node1 Name=gpu Type=a100 File=$home/gpu0" >"$home/gres.conf"

# Each node has its own PID namespace, so killing the PID in NODE.namespace ends all its processes.
cat >"$home/start-node" <<SCRIPT
#!/bin/sh
echo \$\$ >$home/\$1.namespace
exec unshare --pid --mount-proc --kill-child bash -c "slurmd -D -c -N \$1; exit" 2>$home/\$1.log
SCRIPT
chmod +x "$home/start-node"

mungekey --create --keyfile "$home/munge.key"
munged --foreground --force --key-file "$home/munge.key" --socket "$home/munge.socket" \
  --pid-file "$home/munge.pid" --seed-file "$home/munge.seed" 2>"$home/munge.log" &
sleep 1
slurmctld -D 2>"$home/slurmctld.log" &
for node in node1 node2 node3; do
  "$home/start-node" $node &
done
for _ in $(seq 30); do
  if [ "$(sinfo -h -o %T 2>/dev/null)" = idle ]; then
    "$@"
    exit
  fi
  sleep 1
done
tail "$home"/*.log
exit 1
