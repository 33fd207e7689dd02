"""Play the platform's part for each sample case: python run_cases.py INPUT OUTPUT PORT SERVER_COMMAND..."""

import http.client
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

from validate_output import Invalid, require, validate

TEST = Path(__file__).resolve().parents[1]
LIMIT_S = 300  # the platform's limit for becoming healthy
# Monte Carlo peaks in the challenge are 6e-5 to 1.2e-4 Gy and 5e-4 to 1.6e-3 Gy. Far from these, the scale is wrong.
PEAK_LIMITS_GY = {"photon": (3e-5, 2.4e-4), "proton": (2.5e-4, 3.2e-3)}


def call(port, method, path):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=LIMIT_S)) as connection:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def wait_until_healthy(server, port):
    started = time.perf_counter()
    while server.poll() is None and time.perf_counter() - started < LIMIT_S:
        with suppress(ConnectionError):
            if call(port, "GET", "/health")[0] == 200:
                return time.perf_counter() - started
        time.sleep(0.2)
    sys.exit("error: the server did not become healthy")


def run_case(case, input_dir, output_dir, port):
    for entry in input_dir.iterdir():
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    shutil.copytree(case, input_dir, dirs_exist_ok=True)
    subprocess.run(["chmod", "-R", "a+rX", input_dir], check=True)  # for the image's user

    started = time.perf_counter()
    status, body = call(port, "POST", "/invoke")
    seconds = time.perf_counter() - started
    require(status == 201, case.name, f"/invoke answered {status} {body}")

    kept = TEST / "output" / case.name
    shutil.rmtree(kept, ignore_errors=True)
    shutil.copytree(output_dir, kept)
    peaks_gy = validate(case, kept)
    lowest, highest = PEAK_LIMITS_GY[case.name.split("-")[0]]
    peaks = f"{min(peaks_gy):.2e} to {max(peaks_gy):.2e}"
    require(lowest < min(peaks_gy) and max(peaks_gy) < highest, kept, f"peaks of {peaks} Gy are implausible")
    return f"{case.name:<12}{len(peaks_gy):>6}{seconds:>12.2f}{1000 * seconds / len(peaks_gy):>10.1f}   {peaks}"


def main(input_dir, output_dir, port, *command):
    cases = sorted(path.parent for path in TEST.glob("cases/*/stacked-*.json"))
    with (
        tempfile.NamedTemporaryFile() as errors,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=errors, start_new_session=True) as server,
    ):
        try:
            start_up_s = wait_until_healthy(server, int(port))
            rows = [run_case(case, Path(input_dir), Path(output_dir), int(port)) for case in cases]
        except Invalid as error:
            sys.exit(f"invalid: {error}")
        finally:
            # Shown before the stop, which buildah reports as an error.
            sys.stderr.write(Path(errors.name).read_text(errors="replace"))
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)
    print(f"\n{'task':<12}{'maps':>6}{'invoke, s':>12}{'ms a map':>10}   peaks, Gy", *rows, sep="\n")
    print(f"\nStart-up took {start_up_s:.1f} s. All outputs are valid; they are in test/output/.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too
    main(*sys.argv[1:])
