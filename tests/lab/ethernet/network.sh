# shellcheck shell=bash
# Hosts on a simulated Ethernet. Source it after ../lib.sh.
#
# Host number N has the interface eth0, with the addresses 10.77.0.N and fd77::N.

# ethernet_configure NAMESPACE N
ethernet_configure() {
    ip -n "$1" address replace "10.77.0.$2/24" dev eth0
    ip -n "$1" address add "fd77::$2/64" dev eth0 nodad
    ip -n "$1" link set eth0 up
}

# switch=$(ethernet_switch NAME)
ethernet_switch() {
    local switch
    lab_apt nftables
    switch=$(lab_netns "$1")
    ip -n "$switch" link add br0 type bridge mcast_snooping 0
    ip -n "$switch" link set br0 up
    ip netns exec "$switch" nft -f - <<<'table bridge lab {
        chain faults { type filter hook forward priority 0; }
    }'
    echo "$switch"
}

# host=$(ethernet_host SWITCH N [OPTION...]): the options of `ip link add` go to both ends.
ethernet_host() {
    local switch=$1 number=$2 host
    shift 2
    host=$(lab_netns "${switch##*-}$number")
    ip -n "$switch" link add "port$number" "$@" type veth peer name eth0 "$@" netns "$host"
    ip -n "$switch" link set "port$number" master br0 up
    ethernet_configure "$host" "$number"
    echo "$host"
}

# ethernet_lose SWITCH PERCENT: drops that share of UDP from now on.
ethernet_lose() {
    ip netns exec "$1" nft flush chain bridge lab faults
    if (($2)); then
        ip netns exec "$1" nft add rule bridge lab faults \
            meta l4proto udp numgen random mod 100 \<= $(($2 - 1)) counter drop
    fi
}

# ethernet_dropped SWITCH: how many packets the switch has dropped since `ethernet_lose`.
ethernet_dropped() {
    ip netns exec "$1" nft -j list chain bridge lab faults |
        jq '[.. | .counter?.packets? // 0] | add'
}

# ethernet_pair HOST PROVIDER HOST PROVIDER ARGUMENT...: runs `$tautline ARGUMENT...` from the first
# host against the second, and prints the JSON. With IPV6=1 the messages go over IPv6.
ethernet_pair() {
    local near=$1 near_provider=$2 far=$3 far_provider=$4 subnet=10.77.0.0/24 place listener
    shift 4
    [[ -z ${IPV6:-} ]] || subnet=fd77::/64
    place=$(ip -n "$far" -j -4 address show eth0 | jq -r '.[0].addr_info[0].local'):${PORT:-7700}
    ip netns exec "$far" "${tautline:?}" "$1" -p "$far_provider" -d "$subnet" --listen "$place" >&2 &
    listener=$!
    ip netns exec "$near" "$tautline" "$@" -p "$near_provider" -d "$subnet" --connect "$place" --json
    wait "$listener"
}
