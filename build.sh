#!/usr/bin/env bash
# Builds the container image. Arguments go to the builder, for example: ./build.sh --build-arg MAMBA=1
set -euo pipefail
cd "$(dirname "$0")"
source test/support/container.sh

if [[ "$ENGINE" == docker ]]; then
    # Grand Challenge refuses an archive that holds attestations beside the image.
    BUILDX_NO_DEFAULT_ATTESTATIONS=1 docker build --platform linux/amd64 --tag "$IMAGE" "$@" .
else
    buildah build --format docker --platform linux/amd64 --tag "$IMAGE" "$@" .
fi
