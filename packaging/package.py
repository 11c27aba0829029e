#!/usr/bin/env python3
"""Packs a finished build as a .deb, a relocatable tarball or the hardware suite's bundle."""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import os
import platform
import shutil
import sys
import tempfile
import time
from pathlib import Path

from relink import OLDEST, excess_needs, relink
from stage import (
    HERE,
    ROOT,
    Failure,
    cached,
    elf_files,
    install,
    processor_of,
    regular_files,
    run,
    strip,
)

SYSROOTS = {
    "x86_64": "build/deps/glibc-2.28/x86_64-conda-linux-gnu/sysroot",
    "aarch64": "build/deps/glibc-2.28-aarch64/aarch64-conda-linux-gnu/sysroot",
}
DEBIAN_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def last_commit(layout: str, otherwise: str) -> str:
    with contextlib.suppress(Failure):
        return run("git", "log", "-1", f"--format={layout}", cwd=ROOT).strip()
    return otherwise


def archive_of(directory: Path) -> Path:
    archive = directory.with_name(f"{directory.name}.tar.gz")
    plain = ["--sort=name", "--owner=0", "--group=0", f"--mtime=@{os.environ['SOURCE_DATE_EPOCH']}"]
    run(
        "tar", "--create", "--gzip", *plain, "--file", archive, directory.name, cwd=directory.parent
    )
    return archive


def make_tarball(prefix: Path, version: str, scratch: Path) -> Path:
    root = scratch / f"gpuslice-{version}-linux-{processor_of(prefix / 'bin/gpuslice')}"
    shutil.copytree(prefix, root, symlinks=True)
    return archive_of(root)


def make_gpu_bundle(prefix: Path, _version: str, scratch: Path) -> Path:
    """The tarball's files and the hardware suite, laid out as they are in a checkout."""
    root = scratch / "gpuslice-gpu-tests"
    shutil.copytree(prefix, root / "build", symlinks=True)
    for name in ("bench/pace", "tests/gpu", "tests/support"):
        shutil.copytree(ROOT / name, root / name, ignore=shutil.ignore_patterns("__pycache__"))
    (root / "run").symlink_to("tests/gpu/run")
    (root / "README.md").symlink_to("build/share/doc/gpuslice/guides/hardware-suite.md")
    return archive_of(root)


def follow_debian_policy(root: Path) -> None:
    usr = root / "usr"
    (root / "etc/gpuslice").mkdir(parents=True)
    shutil.copy(usr / "share/gpuslice/config.yaml", root / "etc/gpuslice")
    for unit in usr.glob("lib/systemd/system/*.service"):
        unit.write_text(unit.read_text().replace("\nExecStart=", "\nExecStart=/usr/bin/"))
    (usr / "share/zsh/site-functions").rename(usr / "share/zsh/vendor-completions")
    (usr / "share/doc/gpuslice/LICENSE").rename(usr / "share/doc/gpuslice/copyright")
    run("gzip", "-9", "--no-name", *regular_files(usr / "share/man"))
    for library in usr.glob("lib/**/*.so*"):
        library.chmod(0o644)


def needed_libraries(root: Path, scratch: Path) -> str:
    # dpkg-shlibdeps would go by where this machine's glibc has its symbols.
    if not any(excess_needs(file) for file in elf_files(root)):
        return f"libc6 (>= {OLDEST[0]}.{OLDEST[1]})"
    (scratch / "debian").mkdir()
    (scratch / "debian/control").touch()  # dpkg-shlibdeps insists on one.
    return run("dpkg-shlibdeps", "-O", *elf_files(root), cwd=scratch).strip().partition("=")[2]


def make_deb(prefix: Path, version: str, scratch: Path) -> Path:
    architecture = DEBIAN_ARCHITECTURES[processor_of(prefix / "bin/gpuslice")]
    root = scratch / "root"
    shutil.copytree(prefix, root / "usr", symlinks=True)
    follow_debian_policy(root)
    files = regular_files(root)
    control = (HERE / "debian/control").read_text()
    control = control.format(
        version=version,
        architecture=architecture,
        maintainer=last_commit("%an <%ae>", f"root <root@{platform.node()}>"),
        size=sum(file.stat().st_size // 1024 + 1 for file in files),
        libraries=needed_libraries(root, scratch),
    )

    metadata = root / "DEBIAN"
    metadata.mkdir()
    for source in (HERE / "debian").iterdir():
        shutil.copyfile(source, metadata / source.name)
        (metadata / source.name).chmod(0o755 if source.read_text().startswith("#!") else 0o644)
    (metadata / "control").write_text(control)
    (metadata / "md5sums").write_text(
        "".join(
            f"{hashlib.md5(file.read_bytes()).hexdigest()}  {file.relative_to(root)}\n"
            for file in regular_files(root / "usr")
        )
    )
    archive = scratch / f"gpuslice_{version}_{architecture}.deb"
    run("dpkg-deb", "--root-owner-group", "-Zgzip", "-z6", "--build", root, archive)
    return archive


MAKERS = {"deb": make_deb, "tarball": make_tarball, "gpu-bundle": make_gpu_bundle}


def make(formats: set[str], build: Path, sysroot: Path | None, output: Path, scratch: Path) -> None:
    prefix = scratch / "prefix"
    install(build, prefix)
    processor = processor_of(prefix / "bin/gpuslice")
    # A .deb gains too: it installs on older releases. And only this says what a foreign one needs.
    if formats != {"deb"} or processor != platform.machine():
        relink(prefix, build, (sysroot or ROOT / SYSROOTS[processor]).resolve(), scratch)
    strip(prefix, build)
    output.mkdir(parents=True, exist_ok=True)
    for name in sorted(formats):
        archive = MAKERS[name](prefix, cached(build, "CMAKE_PROJECT_VERSION"), scratch)
        print(shutil.move(archive, output / archive.name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="+", choices=MAKERS)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--output", type=Path, default=Path("dist"))
    parser.add_argument("--sysroot", type=Path, help="glibc 2.28, with its development files")
    options = parser.parse_args()
    build = options.build.resolve()

    os.umask(0o022)
    os.environ.pop("DESTDIR", None)
    os.environ.setdefault("SOURCE_DATE_EPOCH", last_commit("%ct", str(int(time.time()))))
    try:
        with tempfile.TemporaryDirectory() as scratch:
            make(set(options.formats), build, options.sysroot, options.output, Path(scratch))
    except Failure as failure:
        sys.exit(f"package: {failure}")


if __name__ == "__main__":
    main()
