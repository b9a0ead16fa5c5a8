# shellcheck shell=bash
# A Slurm cluster of two nodes on one host. It authenticates nobody, so it must stay in a private
# network namespace.

# start_slurm NAMESPACE ADDRESS: Slurm resolves no address unless one beside loopback exists.
start_slurm() {
    local namespace=$1 address=$2 folder=$LAB_TMP/slurm host node
    host=$(hostname -s)
    mkdir -p "$folder"/{state,n1,n2}
    export SLURM_CONF=$folder/slurm.conf
    cat >"$SLURM_CONF" <<CONF
ClusterName=lab
SlurmctldHost=$host($address)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/linear
SlurmdParameters=config_overrides
MailProg=/bin/true
KillWait=1
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/%n
TmpFS=$folder/%n
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/%n.pid
NodeName=n1 NodeHostname=$host NodeAddr=$address Port=17001 CPUs=32
NodeName=n2 NodeHostname=$host NodeAddr=$address Port=17002 CPUs=32
PartitionName=lab Nodes=ALL Default=YES State=UP
CONF
    # Nothing above uses cgroups; naming a version spares slurmd a search that fails in here.
    echo CgroupPlugin=cgroup/v1 >"$folder/cgroup.conf"
    ip netns exec "$namespace" slurmctld -D >>"$folder/log" 2>&1 &
    for node in n1 n2; do
        ip netns exec "$namespace" slurmd -D -N $node >>"$folder/log" 2>&1 &
    done
    local limit=$((SECONDS + 40))
    until [[ $(ip netns exec "$namespace" sinfo -h -t idle -o %D 2>/dev/null) == 2 ]]; do
        ((SECONDS < limit)) || lab_fail "Slurm did not start:"$'\n'"$(cat "$folder/log")"
        sleep 0.2
    done
}
