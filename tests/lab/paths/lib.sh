# shellcheck shell=bash
# Hosts, and a client and a server whose paths can be taken away. Source it after ../lib.sh, and set `trial`.

# Commands to run the server and the client under.
server_with=() client_with=()

# hosts NAME...: sets each variable to a new host.
hosts() {
    local name
    for name; do
        printf -v "$name" %s "$(lab_netns "$name$BASHPID")"
    done
}

on() { ip netns exec "$@"; }

# eventually COMMAND...: waits for the command to succeed.
eventually() {
    local deadline=$((SECONDS + ${PATIENCE:-60}))
    until "$@"; do
        ((SECONDS < deadline)) || { tail "$LAB_TMP"/{server,client}.log; lab_fail "never: $*"; }
        sleep 0.05
    done
}

# cable HOST DEVICE ADDRESS/BITS HOST DEVICE ADDRESS/BITS: as `lab_veth`, and usable at once.
cable() {
    on "$1" sysctl -qw net.ipv6.conf.default.accept_dad=0
    on "$4" sysctl -qw net.ipv6.conf.default.accept_dad=0
    lab_veth "$@"
    eventually is_up "$1" "$2"
    eventually is_up "$4" "$5"
}

# Makes the hosts `a` and `b`.
# shellcheck disable=SC2154 # `hosts` sets them.
two_rails() {
    hosts a b
    cable "$a" eth0 192.0.2.1/24 "$b" eth0 192.0.2.2/24
    cable "$a" eth1 198.51.100.1/24 "$b" eth1 198.51.100.2/24
}

is_up() { ip -n "$1" -brief link show "$2" | grep -q ' UP '; }

# firewall HOST HOOK [RULE]: the host's one rule, or none.
firewall() {
    on "$1" nft "add table inet wall; flush table inet wall;
        add chain inet wall $2 { type filter hook $2 priority 0; }; ${3:+add rule inet wall $2 $3}"
}

# serve HOST [HOST:PORT]: starts the server. Without a port, its address is in $LAB_TMP/address.
serve() {
    : >"$LAB_TMP/server.log"
    # shellcheck disable=SC2154 # The suite sets it.
    ip netns exec "$1" "${server_with[@]}" "$trial" serve "${2:-$LAB_TMP/address}" >>"$LAB_TMP/server.log" 2>&1 &
    server=$!
    # shellcheck disable=SC2064 # The step's own shell ends with its server.
    trap "kill $server 2>/dev/null || true" EXIT
    eventually grep -q serving "$LAB_TMP/server.log"
}

# call HOST [HOST:PORT]: a few rounds of checked traffic.
call() {
    on "$1" "${client_with[@]}" "$trial" call "${2:-$LAB_TMP/address}" "${LENGTH:-100000}" 2>&1 | tee "$LAB_TMP/client.log"
}

# keep_calling HOST [HOST:PORT]: the same until `hang_up`.
keep_calling() {
    rm -f "$LAB_TMP/stop"
    : >"$LAB_TMP/client.log"
    on "$1" "${client_with[@]}" "$trial" call "${2:-$LAB_TMP/address}" "${LENGTH:-100000}" "$LAB_TMP/stop" \
        >>"$LAB_TMP/client.log" 2>&1 &
    client=$!
    eventually said '^route'
}

hang_up() {
    touch "$LAB_TMP/stop"
    wait "$client" || { cat "$LAB_TMP"/{server,client}.log; return 1; }
    cat "$LAB_TMP/client.log"
}

# said PATTERN [COUNT]: the client has printed so many such lines, at least.
said() { (($(grep -c -- "$1" "$LAB_TMP/client.log") >= ${2:-1})); }

# sent HOST DEVICE: the bytes that have left by it.
sent() { ip -n "$1" -stats -json link show "$2" | jq '.[0].stats64.tx.bytes'; }

has_sent() { (($(sent "$1" "$2") >= $3)); }
