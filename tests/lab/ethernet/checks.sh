# shellcheck shell=bash
# The checks of the ethernet suite. Source it after network.sh.

# eventually COMMAND...: fails if the command has not succeeded after 20 s.
eventually() {
    local deadline=$((SECONDS + 20))
    until "$@"; do
        ((SECONDS < deadline)) || return 1
        sleep 0.05
    done
}

# start_bystander HOST HOST: an ordinary TCP connection, which carries a line every 50 ms.
start_bystander() {
    touch "$LAB_TMP/bystander"
    ip netns exec "$2" socat -u TCP-LISTEN:7600 "OPEN:$LAB_TMP/bystander,append" &
    ip netns exec "$1" bash -c \
        'while echo; do sleep 0.05; done | socat -u - TCP:10.77.0.2:7600,retry=100,interval=0.1' &
}

bystander_lines() { wc -l <"$LAB_TMP/bystander"; }
bystander_is_past() { (($(bystander_lines) > $1)); }
bystander_is_alive() { eventually bystander_is_past "$(bystander_lines)"; }

# counter HOST NAME: one of the kernel's, summed over IPv4 and IPv6.
counter() {
    ip netns exec "$1" nstat -asjz | jq --arg name "$2" '.kernel | .["Udp\($name)"] + .["Udp6\($name)"]'
}

# driver_counter HOST PATTERN: the veth's counters whose names match, one a line.
driver_counter() { ip netns exec "$1" ethtool -S eth0 | awk "/$2/ {print \$2}"; }

redirected() { driver_counter "$1" 'rx_queue_.*_xdp_redirect' | jq -s add; }

# passes HOST PROVIDER HOST PROVIDER
passes() {
    local cut=() result
    lab_quick && cut=(--quick)
    result=$(ethernet_pair "$@" check "${cut[@]}" --timeout 60)
    jq -e --arg provider "$2" \
        '.provider == $provider and .device == "eth0" and .passed > 0 and .failed == 0' <<<"$result" ||
        lab_fail "$result"
}

# conforms HOST PROVIDER HOST PROVIDER: and by the kernel's count, xdp's packets took the rings.
conforms() {
    local by_socket by_ring
    by_socket=$(counter "$1" InDatagrams) by_ring=$(redirected "$1")
    passes "$@"
    by_socket=$(($(counter "$1" InDatagrams) - by_socket)) by_ring=$(($(redirected "$1") - by_ring))
    [[ $2 != xdp ]] || ((by_ring > 100 * by_socket)) ||
        lab_fail "$by_ring packets took the rings, and $by_socket a socket"
    [[ $(counter "$3" InCsumErrors) == 0 ]] || lab_fail "the kernel found wrong checksums"
}

# conforms_in_part HOST HOST: xdp against udp, where long packets must take the kernel's socket.
conforms_in_part() {
    passes "$1" xdp "$2" udp
    (($(redirected "$1") > 0)) || lab_fail "no packet took the rings"
}

# with_loss SWITCH PERCENT COMMAND...
with_loss() {
    ethernet_lose "$1" "$2"
    "${@:3}"
    (($(ethernet_dropped "$1") > 0)) || lab_fail "the switch dropped nothing"
    ethernet_lose "$1" 0
}

has_dropped() { (($(ethernet_dropped "$1") > 0)); }

# with_partition SWITCH COMMAND...: after the first megabyte of UDP, nothing passes for 2 s.
with_partition() {
    local work
    ip netns exec "$1" nft add rule bridge lab faults meta l4proto udp quota over 1 mbytes counter drop
    "${@:2}" &
    work=$!
    eventually has_dropped "$1"
    ip netns exec "$1" nft add rule bridge lab faults drop
    sleep 2
    ethernet_lose "$1" 0
    wait "$work"
}

# spray_queues SWITCH PORT: from now on, moves a port's traffic to its next queue every 50 ms.
spray_queues() {
    # shellcheck disable=SC2016 # The inner shell expands them.
    ip netns exec "$1" bash -ec 'cpus=$(awk "/^Cpus_allowed:/ {print \$2}" /proc/self/status)
        while :; do
            for queue in "/sys/class/net/$0/queues"/tx-*; do
                echo "$cpus" >"$queue/xps_cpus"
                sleep 0.05
                echo 0 >"$queue/xps_cpus"
            done
        done' "$2" &
}

# used_every_queue HOST COUNT
used_every_queue() {
    driver_counter "$1" 'rx_queue_.*_xdp_redirect' | jq -se "map(select(. > 0)) | length == $2"
}

has_program() { ip -n "$1" -j link show eth0 | jq -e '.[0].xdp' >/dev/null; }
has_no_program() { ! has_program "$1"; }
has_redirected() { (($(redirected "$1") > $2)); }

# stream HOST HOST: starts a long xdp run, sets `listener` and `caller`, and waits for traffic.
stream() {
    local before options=(bench lat -p xdp -d eth0 --timeout 60)
    before=$(redirected "$2")
    ip netns exec "$2" "${tautline:?}" "${options[@]}" --listen 10.77.0.2:7701 &
    listener=$!
    ip netns exec "$1" "$tautline" "${options[@]}" --connect 10.77.0.2:7701 \
        --size 8 --seconds 600 --wait block 2>"$LAB_TMP/caller" &
    caller=$!
    eventually has_redirected "$2" $((before + 100))
}

# survives_a_kill HOST HOST
survives_a_kill() {
    local listener caller
    stream "$1" "$2"
    has_program "$2"
    bystander_is_alive
    kill -KILL "$listener"
    if wait "$caller"; then lab_fail "the run did not fail"; fi
    grep "has exited" "$LAB_TMP/caller" || lab_fail "$(<"$LAB_TMP/caller")"
    eventually has_no_program "$2"
    has_no_program "$1"
}

# second_endpoint_falls_back HOST HOST
second_endpoint_falls_back() {
    local listener caller result
    stream "$1" "$2"
    result=$(ethernet_pair "$1" xdp "$2" xdp bench lat --size 8 --seconds 0.1 --wait block --verify \
        2>"$LAB_TMP/second")
    kill "$listener" "$caller"
    jq -e '.provider == "udp"' <<<"$result"
    grep "another endpoint has xdp on eth0" "$LAB_TMP/second"
    eventually has_no_program "$1"
}

# is_refused HOST TEXT [WRAPPER...]: xdp does not open, and the reason holds the text.
is_refused() {
    local output
    if output=$(ip netns exec "$1" "${@:3}" "${tautline:?}" info -p xdp -d eth0 2>&1); then
        lab_fail "xdp opened: $output"
    fi
    [[ $output == *"$2"* ]] || lab_fail "expected '$2' in: $output"
}

# info_leaves_the_interface_alone HOST: with no privilege, an attempt to attach would fail.
info_leaves_the_interface_alone() {
    ip netns exec "$1" setpriv --bounding-set=-all --inh-caps=-all "${tautline:?}" info --allow-beta |
        grep -E "^remote: +xdp"
}

# respects_another_program HOST
respects_another_program() {
    ip -n "$1" link set eth0 xdp object /usr/lib/*/bpf/xdp-dispatcher.o section xdp
    is_refused "$1" "xdp off"
    has_program "$1"
}

# join_by_narrow_router HOST ROUTER HOST: the router forwards no packet above 1200 bytes whole.
join_by_narrow_router() {
    local number=1 host
    ip netns exec "$2" sysctl -qw net.ipv4.ip_forward=1
    for host in "$1" "$3"; do
        lab_veth "$host" eth0 "10.77.0.$((4 * number + 1))/30" "$2" "port$number" "10.77.0.$((4 * number + 2))/30"
        ip -n "$host" route add default via "10.77.0.$((4 * number + 2))"
        ip -n "$2" route add "10.77.0.$((4 * number + 1))" dev "port$number" mtu lock 1200
        number=$((number + 1))
    done
}
