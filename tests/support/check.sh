#!/usr/bin/env bash
# usage: check.sh STATUS PATTERN COMMAND...
#
# Runs a C test. It passes if COMMAND exits with STATUS, its output matches the extended regular
# expression PATTERN, and none of its processes reported a fault. An exit status alone would miss the
# reports of a rank that is killed on purpose, or of a child that nobody waits for.
set -u
status=$1 pattern=$2
shift 2

skipped=77
# From the sanitizers, test_fail and `weft run`, whose status is only that of the first failure.
reports='Sanitizer|runtime error:|  last error:|weft: rank [0-9]+ exited'
# By default the thread sanitizer delays each exit by a second.
export TSAN_OPTIONS="atexit_sleep_ms=0 ${TSAN_OPTIONS:-}"
# Idle OpenMP threads would spin, and take the cores from other ranks.
export OMP_WAIT_POLICY=passive
# A store at a port makes a key in the home directory.
HOME=$(mktemp -d) && trap 'rm -r "$HOME"' EXIT || exit

# The pipe stays open until the last process has ended. tee shows the output of a test that hangs.
exec {shown}>&1
output=$(set -o pipefail; "$@" {shown}>&- 2>&1 | tee >(cat >&"$shown"))
got=$?

fail() {
    echo "FAILED: $1"
    exit 1
}
[[ $output =~ $reports ]] && fail "a process reported a fault"
((got == skipped)) && exit $skipped
((got == status)) || fail "the exit status is $got, not $status"
[[ $output =~ $pattern ]] || fail "the output lacks \"$pattern\""
