#!/usr/bin/env bash
# Runs every sample case through the server, validates the outputs and prints the timings.
# With --docker the server is the container image, which is built first unless --no-build follows.
set -euo pipefail
cd "$(dirname "$0")/.."

case "$*" in
    "" | --docker | "--docker --no-build") ;;
    *) echo "usage: $0 [--docker [--no-build]]" >&2; exit 2 ;;
esac
source test/support/venv.sh
if (($#)); then source test/support/container.sh; fi
if [[ "$*" == --docker ]]; then ./build.sh; fi

scratch="$(mktemp -d)"
input="$scratch/input" output="$scratch/output" container="beam3r-test-$$"
mkdir -m 755 "$input"
mkdir -m 777 "$output"
port="$(python -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')"
mounts=(--volume "$input:/input:ro" --volume "$output:/output")
mode="${1:+$ENGINE}"

clean_up() {
    set +e
    # What the image's user wrote, only that user may delete.
    case "$mode" in
        docker)
            docker rm --force "$container"
            docker run --rm "${mounts[@]}" --entrypoint find "$IMAGE" /output -mindepth 1 -delete
            ;;
        buildah)
            buildah run "${mounts[@]}" "$container" -- find /output -mindepth 1 -delete
            buildah rm "$container"
            ;;
    esac >/dev/null 2>&1
    rm -rf "$scratch"
}
trap clean_up EXIT

case "$mode" in
    docker)
        server=(docker run --name "$container" --read-only --tmpfs /tmp:exec --publish "127.0.0.1:$port:4743")
        if [[ "$(docker info --format '{{.Runtimes}}')" == *nvidia* ]]; then server+=(--gpus all); fi
        server+=("${mounts[@]}" "$IMAGE")
        ;;
    buildah)
        buildah from --quiet --pull-never --name "$container" "$IMAGE" >/dev/null
        # buildah ignores the entry point and shares the host's network.
        read -ra entry <<<"$(buildah inspect --format '{{range .OCIv1.Config.Entrypoint}}{{.}} {{end}}' "$container")"
        server=(buildah run "${mounts[@]}" "$container" -- "${entry[@]}" serve --host 127.0.0.1 --port "$port")
        ;;
    *) server=(python inference.py serve --input "$input" --output "$output" --port "$port") ;;
esac

python test/support/run_cases.py "$input" "$output" "$port" "${server[@]}"
