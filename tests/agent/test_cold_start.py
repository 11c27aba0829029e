"""With no persistence daemon the GPUs take 30 s to wake, and that is no failure.

The commands run side by side, each on a machine of its own, so that the wait is paid once.
"""

import subprocess
import sys

from support import BIN, LIB, NOBODY, ROOT, public_build, require_root

LOAD = "gpuslice-load --kernels 1"
OVERLAP = f"gpuslice run --share 1/4 --mode overlap -- {LOAD}"
RANK = "import gpuslice\nwith gpuslice.mps(): print('inside')"
NVML_WAKES = "gpuslice-sim set nvml_hangs=1; (sleep 31; gpuslice-sim set nvml_hangs=0) &"
# A user cannot start this agent, and finds no socket until it has heard from NVML.
SYSTEM_AGENT = 'chmod 755 "$GPUSLICE_STATE_DIR"; gpusliced >/dev/null 2>&1 &'
AS_NOBODY = f"setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups $PUBLIC/bin/"

# The knob that is slow, the command, and what it must print.
CASES = [
    ("mps_server_time", OVERLAP, " 26 SMs"),
    ("wake_time", OVERLAP, " 26 SMs"),
    ("context_time", "gpuslice run --share 1/4 --mode overlap -- echo granted", "granted"),
    ("wake_time", "CUDA_VISIBLE_DEVICES=0 gpuslice run -- echo granted", "granted"),
    ("mps_server_time", "gpuslice mps start --server", "with server"),
    ("mps_server_time", f'{sys.executable} -c "{RANK}"', "inside"),
    ("wake_time", "gpuslice doctor", "1 GPU, CUDA"),
    ("mps_server_time", "gpuslice selftest --only mps", "lists the job as a client"),
    ("wake_time", "gpuslice selftest --only view", "pass"),
    (None, f"{NVML_WAKES} gpuslice run -- echo granted", "granted"),
    (None, f"{NVML_WAKES} gpuslice ls", "Simulated GPU"),
    (None, f"{NVML_WAKES} gpuslice mps start --gpu 0", "Started"),
    (None, f"{NVML_WAKES} {SYSTEM_AGENT} {AS_NOBODY}gpuslice run -- echo granted", "granted"),
]


def test_nothing_gives_up_on_a_cold_start(machine, tmp_path):
    require_root()
    (tmp_path / "gpuslice").mkdir()  # The Python package, as a wheel would lay it out.
    for part in (*(ROOT / "python/gpuslice").glob("*.py"), BIN, LIB):
        (tmp_path / "gpuslice" / part.name).symlink_to(part)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    env = {"PYTHONPATH": tmp_path, "PUBLIC": public_build()}
    running = [
        machine(**{knob: "31s"} if knob else {}).popen("sh", "-c", command, env=env, **options)
        for knob, command, _ in CASES
    ]
    for process, (knob, command, expected) in zip(running, CASES):
        printed = process.communicate()[0]
        assert (process.returncode, expected in printed) == (0, True), (knob, command, printed)
