#!/bin/sh
# usage: namespaces.sh HOSTS COMMAND...
#
# Runs COMMAND beside that many network namespaces, host0, host1, ..., each with an eth0 at
# 10.77.0.1, 10.77.0.2, ... The other ends, link0, link1, ..., are on a bridge in COMMAND's own
# namespace, which has no way out. Nothing outlives COMMAND. Exits with 77 if that is not allowed.
set -eu
PATH=$PATH:/usr/sbin:/sbin

if [ -z "${WEFT_TEST_NAMESPACES:-}" ]; then
    [ "$(id -u)" = 0 ] && user= || user=--map-root-user
    if ! unshare $user --net --mount sh -c 'mount -t sysfs sysfs /sys &&
        ip link add name bridge0 type bridge && ip link add name link0 type veth peer name eth0'; then
        echo "This needs iproute2, and the right to make network namespaces." >&2
        exit 77
    fi
    WEFT_TEST_NAMESPACES=1 exec unshare $user --net --mount sh "$0" "$@"
fi

hosts=$1
shift
export PATH
unset WEFT_INTERFACE UCX_NET_DEVICES
mount -t tmpfs tmpfs /run
mount -t sysfs sysfs /sys
ip link set lo up
ip link add name bridge0 up type bridge
ip address add 10.77.0.254/24 dev bridge0
for host in $(seq 0 $((hosts - 1))); do
    ip netns add "host$host"
    ip link add name "link$host" master bridge0 up type veth peer name eth0 netns "host$host"
    ip -n "host$host" -batch - <<EOF
link set lo up
address add 10.77.0.$((host + 1))/24 dev eth0
link set eth0 up
EOF
done
# UCX passes over an interface that does not yet report its carrier.
for host in $(seq 0 $((hosts - 1))); do
    until ip -n "host$host" link show eth0 | grep -q 'state UP'; do sleep 0.02; done
done
exec "$@"
