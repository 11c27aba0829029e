"""The sweep guide with Optuna, Dask and Ray. `make test-sweeps` installs them and runs this."""

import shutil
from pathlib import Path

import pytest
from guides.page import OFFLINE, Page, environment
from support import BUILD, require_root
from support.agent import ls


@pytest.mark.parametrize(
    ("library", "output", "slices"),
    [
        ("Optuna", "best {'batch'", 8),
        ("Dask", "losses [0.125, 0.0625,", 2),
        ("Ray", "losses [0.0625, 0.03125, 0.015625]", 4),
    ],
)
def test_the_trials_run_in_slices(machine, tmp_path, library, output, slices):
    require_root()
    box = machine(gpus="2x16GiB")
    ls(box)
    page = Page("sweep.md")
    page.save_scripts(tmp_path)
    shutil.copy(Path(__file__).with_name("train.py"), tmp_path)
    env = environment(box, tmp_path, BUILD / "deps/sweeps/bin/python")
    # Ray would otherwise look for its public address, ask which cloud it is in, and report its use.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    env["RAY_TMPDIR"] = str(box.directory)

    assert (
        output
        in page.run(box, f"With {library}", *OFFLINE, env=env, cwd=tmp_path, timeout=170).stdout
    )
    ran = ls(box, "--all")["slices"]
    assert len(ran) >= slices
    assert max(entry["gpus"][0]["memory_peak"] for entry in ran) > 512 << 20
