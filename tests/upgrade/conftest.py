"""Machines on which the released commit is installed."""

import pytest
from upgrade.installation import RELEASE, Installation


@pytest.fixture
def installed(machine, tmp_path):
    """The release on a simulated machine, with no agent yet."""
    if not (RELEASE.parent / "commit").exists():
        pytest.skip("needs the released commit, which `make test-upgrade` builds in a full clone")
    installation = Installation(machine(), tmp_path)
    yield installation
    if installation.agent:
        print(installation.agent.log())


@pytest.fixture
def node(installed):
    """The same, with the released agent serving."""
    return installed.start_agent()
