# Runs `fedsim deploy` with the container's command, and keeps a revoked device stopped.
#
# The restart policies that bring a container back after a reboot also restart it after any exit. So
# a revoked device's container does not exit: it idles without fedsim, and turns unhealthy.
REVOKED=3

[ "${1-}" = join ] || exec fedsim deploy "$@"

trap 'kill $!; wait $!; exit $?' INT TERM
fedsim deploy "$@" &
wait $!
status=$?
[ $status = $REVOKED ] || exit $status

echo "This device was revoked, and stays stopped. Remove it with: docker compose down" >&2
trap 'kill $!; exit $REVOKED' INT TERM
sleep infinity &
wait $!
