#!/usr/bin/env bash
# Writes the two uploads for Grand Challenge into dist/, or into the folder given: the image that ./build.sh made,
# and the weights. BEAM3R_WEIGHTS names another folder of bundles.
set -euo pipefail
dist="$(realpath -m "${1:-$(dirname "$0")/dist}")"
weights="$(realpath -m "${BEAM3R_WEIGHTS:-$(dirname "$0")/model_weights}")"
cd "$(dirname "$0")"
source test/support/container.sh

for particle in photon proton; do
    [[ -f "$weights/$particle.safetensors" ]] || { echo "error: $weights: no $particle.safetensors" >&2; exit 1; }
done
if ! "$ENGINE" inspect --type image "$IMAGE" >/dev/null 2>&1; then
    echo "error: there is no image named $IMAGE; run ./build.sh first" >&2
    exit 1
fi

mkdir -p "$dist"
partial="$(mktemp -d "$dist/.partial-XXXXXX")"
trap 'rm -rf "$partial"' EXIT
compress=("$(command -v pigz || echo gzip)" --fast)

# The platform unpacks this into /opt/ml/model, so it has no parent folder, and the image's user must be able to read it.
(cd "$weights" && tar --create --gzip --dereference --owner 0 --group 0 --mode a+r --file "$partial/model.tar.gz" -- *)

if [[ "$ENGINE" == docker ]]; then
    docker save "$IMAGE" | "${compress[@]}" >"$partial/beam3r.tar.gz"
else
    buildah push --quiet "$IMAGE" "docker-archive:$partial/beam3r.tar:$IMAGE"
    "${compress[@]}" "$partial/beam3r.tar"
fi

mv "$partial"/*.tar.gz "$dist"
du -h "$dist/beam3r.tar.gz" "$dist/model.tar.gz"
