#!/usr/bin/env bash
# Builds both images without a Docker engine or a registry. Needs root, buildah and debootstrap.
# Arguments go to buildah, as in: docker/build.sh --build-arg TORCH_INDEX=URL
set -euo pipefail
cd "$(dirname "$0")/.."
export STORAGE_DRIVER=vfs BUILDAH_ISOLATION=chroot BUILDAH_FORMAT=docker

if ! buildah inspect --type image fedsim-base >/dev/null 2>&1; then
  root=$(mktemp -d)
  debootstrap --variant=minbase bookworm "$root" >/dev/null
  rm -rf "$root"/var/cache/apt/* "$root"/var/lib/apt/lists/* "$root"/usr/share/{doc,locale,man}/*
  container=$(buildah from scratch)
  buildah add --quiet "$container" "$root" /
  buildah commit --quiet --rm "$container" fedsim-base
  rm -rf "$root"
fi
for role in device server; do
  buildah build --pull-never --file docker/Dockerfile --build-arg BASE=localhost/fedsim-base \
    --target $role --tag fedsim-$role "$@" .
done
buildah images
