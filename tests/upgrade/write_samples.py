"""Has a release write one of each stored format, for tests/unit/formats/VERSION.

    PYTHONPATH=tests build/deps/venv/bin/python tests/upgrade/write_samples.py PREFIX DIRECTORY

PREFIX is a whole build or installation of the release, with its Kubernetes plugin. Run it once for
each release, as root. The samples hold times and PIDs, which the tests that read them spell out.
"""

import argparse
import shutil
import struct
import tempfile
from pathlib import Path

from kubernetes.test_plugin import Node, sharing
from pace.paced import MS, hami_variables, in_slice, prepare, spin_for
from support import GiB, Machine, wait_until
from support.agent import hold, slices

OUT_OF_MEMORY = 2
WAITING, HOLDING = 1, 2


def keep_sparse(contents: bytes, sample: Path) -> None:
    """Most of a shared file is the zeros at its end, which its test puts back."""
    sample.write_bytes(contents.rstrip(b"\0"))


def only(directory: Path, pattern: str) -> Path:
    (path,) = directory.glob(pattern)
    return path


def write_slice(box: Machine, samples: Path) -> None:
    options = "--name=train --mode=isolated --memory=2G --compute=30% --burst"
    # Through a shell, so that the command in the records has no path of this machine.
    shell = ["sh", "-c", "TRAIN=\"$*\" exec gpuslice run $0 -- sh -c 'exec $TRAIN'", options]
    job = prepare(box.job(*shell))
    box.run("gpuslice", "set", "train", "--memory=3G", check=True)
    job.free(job.alloc(2 * GiB))
    job.alloc(GiB)
    assert job.try_alloc(2 * GiB) == OUT_OF_MEMORY
    spin_for(job, 100)
    keep_sparse(only(box.state_dir, "slices/*/ledger").read_bytes(), samples / "ledger")
    shutil.copyfile(only(box.state_dir, "slice-records/*"), samples / "slice-record.json")
    job.exit()
    wait_until(lambda: slices(box, "--all")["train"]["state"] == "ended")
    shutil.copyfile(box.state_dir / "history.jsonl", samples / "history.jsonl")


def write_turn_page(box: Machine, samples: Path) -> None:
    def contested() -> bytes:
        page = only(box.state_dir, "turns/*").read_bytes()
        flags = {
            flags & (WAITING | HOLDING) for (flags,) in struct.iter_unpack("40xH6x", page[64:])
        }
        return (
            page if {WAITING, HOLDING} <= flags and all(struct.unpack_from("8xqq", page)) else b""
        )

    jobs = [in_slice(box, "guaranteed", "--compute", "50%"), in_slice(box, "unlimited")]
    for job in jobs:
        job.send(f"seconds(10000, lambda: launch(spin, {2 * MS}))")
    keep_sparse(wait_until(contested, "one job to wait for the other"), samples / "turn-page")


def write_daemon_record(box: Machine, samples: Path) -> None:
    hold(box, "--mode overlap --share 1/4").init()
    shutil.copyfile(only(box.state_dir, "daemon-records/*"), samples / "daemon-record.json")


def write_standalone_ledger(box: Machine, samples: Path) -> None:
    cache = box.directory / "cache"
    variables = hami_variables(cache, CUDA_DEVICE_MEMORY_LIMIT="4g")
    library = Path(shutil.which("gpuslice", path=box.env["PATH"])).parents[1] / "lib"
    box.job(env={**variables, "LD_PRELOAD": library / "libgpuslice-quota.so"}).init().alloc(GiB)
    keep_sparse(only(box.directory, "cache*").read_bytes(), samples / "standalone-ledger")


def write_booking(box: Machine, samples: Path) -> None:
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        config = sharing("mps", 4, "failRequestsGreaterThanOne: false")
        node = Node(box, Path(directory), config, keeper=False)
        node.run("train", count=2)
        booking = only(node.files, "bookings/*.booking")
        shutil.copyfile(booking, samples / booking.name)  # kubelet keeps the name, too.
        node.kubelet.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("directory", type=Path)
    options = parser.parse_args()
    options.directory.mkdir(exist_ok=True)
    writers = write_slice, write_turn_page, write_daemon_record, write_standalone_ledger
    for write in (*writers, write_booking):
        with Machine() as box:
            box.env["PATH"] = f"{options.prefix.resolve()}/bin:{box.env['PATH']}"
            write(box, options.directory)


if __name__ == "__main__":
    main()
