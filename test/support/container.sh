# Sourced by the scripts that need the image. Sets IMAGE, and ENGINE to docker or, where no daemon answers, buildah.

IMAGE="${BEAM3R_IMAGE:-beam3r}"
ENGINE="${BEAM3R_ENGINE:-}"

if [[ -z "$ENGINE" ]]; then
    if docker info >/dev/null 2>&1; then
        ENGINE=docker
    elif command -v buildah >/dev/null; then
        ENGINE=buildah
    else
        echo "error: the image needs a running Docker engine, or buildah" >&2
        exit 1
    fi
fi

case "$ENGINE" in
    docker) ;;
    # These two settings need neither a container runtime nor overlay mounts, so they also work inside a container.
    buildah) export BUILDAH_ISOLATION="${BUILDAH_ISOLATION:-chroot}" STORAGE_DRIVER="${STORAGE_DRIVER:-vfs}" ;;
    *) echo "error: BEAM3R_ENGINE must be docker or buildah, got $ENGINE" >&2; exit 1 ;;
esac
