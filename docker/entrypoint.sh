# Runs `fedsim deploy` with the container's command, and keeps a revoked device stopped.
#
# The restart policies that bring a container back after a reboot also restart it after any exit. So
# a revoked device's container does not exit: it idles without fedsim, and turns unhealthy.
TURNED_AWAY=3  # the device was revoked, or its token has expired

[ "${1-}" = join ] || exec fedsim deploy "$@"

trap 'kill $!; wait $!; exit $?' INT TERM
fedsim deploy "$@" &
wait $!
status=$?
[ $status = $TURNED_AWAY ] || exit $status

echo "This device stays stopped. With a new token, run: docker compose restart" >&2
trap 'kill $!; exit $TURNED_AWAY' INT TERM
sleep infinity &
wait $!
