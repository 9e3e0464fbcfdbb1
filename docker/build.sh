#!/usr/bin/env bash
# Builds both images without a Docker engine or a registry. Needs root, buildah and debootstrap.
# Arguments go to buildah, as in: docker/build.sh --build-arg EXTRA_PACKAGES=timm
# TAG ends the images' names. pip's PIP_CERT, PIP_FIND_LINKS and PIP_INDEX_URL hold in the build too.
set -euo pipefail
cd "$(dirname "$0")/.."
export BUILDAH_ISOLATION=${BUILDAH_ISOLATION:-chroot} BUILDAH_FORMAT=docker

if ! buildah inspect --type image fedsim-base >/dev/null 2>&1; then
  root=$(mktemp -d)
  trap 'rm -rf --one-file-system "$root"' EXIT
  chmod 755 "$root"
  debootstrap --variant=minbase bookworm "$root" >/dev/null
  rm -rf "$root"/var/cache/apt/* "$root"/var/lib/apt/lists/* "$root"/usr/share/{doc,locale,man}/*
  container=$(buildah from scratch)
  buildah add --quiet "$container" "$root" /
  buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
  buildah commit --quiet --rm "$container" fedsim-base
fi

options=(--layers --pull-never --file docker/Dockerfile --build-arg BASE=localhost/fedsim-base)
for setting in PIP_CERT PIP_FIND_LINKS PIP_INDEX_URL; do
  value=${!setting:-}
  if [ -e "$value" ]; then
    options+=(--volume "$(realpath "$value"):/run/$setting:ro" --build-arg "$setting=/run/$setting")
  elif [ -n "$value" ]; then
    options+=(--build-arg "$setting=$value")
  fi
done
for role in device server; do
  buildah build "${options[@]}" --target $role --tag "fedsim-$role:${TAG:-latest}" "$@" .
done
buildah images --filter 'reference=localhost/fedsim-*'
