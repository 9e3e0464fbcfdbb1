#!/usr/bin/env bash
# Trains the demo with a server and two devices that run from the images of build.sh, on loopback.
set -euo pipefail
export STORAGE_DRIVER=vfs BUILDAH_ISOLATION=chroot
folder=$(mktemp -d)
server=$(buildah from --pull-never fedsim-server)
device=$(buildah from --pull-never fedsim-device)
# Unlike Docker, buildah puts an image's declared volumes over the ones that it is given.
buildah config --volume /bundle- "$server"
buildah config --volume /bundle/data- --volume /bundle/state- "$device"
started=()
finish() {
  kill "${started[@]}" || true
  wait
  buildah rm "$server" "$device" >/dev/null
  rm -rf "$folder"
}
trap finish EXIT

fedsim deploy init demo --server localhost --devices 2 --set rounds=5 --out "$folder/out"
chown -R 1000:1000 "$folder/out"
buildah run -v "$folder/out/server:/bundle" "$server" fedsim deploy serve /bundle &
started+=($!)
for bundle in "$folder"/out/devices/*; do
  buildah run -v "$bundle:/bundle:ro" -v "$bundle/data:/bundle/data:ro" \
    -v "$bundle/state:/bundle/state" "$device" fedsim deploy join /bundle &
  started+=($!)
done
buildah run -v "$folder/out/server:/bundle" "$server" fedsim deploy submit /bundle
buildah run -v "$folder/out/server:/bundle" "$server" fedsim deploy status /bundle
find "$folder"/out/devices/device-0/state/alive -mmin -1 | grep -q .
echo "The images trained the demo."
