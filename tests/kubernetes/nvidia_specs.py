"""CDI specs in the shapes that NVIDIA's container toolkit writes."""

from __future__ import annotations

OPERATORS_SPEC = "management.nvidia.com-gpu.yaml"
CONTROL_NODES = ["/dev/nvidiactl", "/dev/nvidia-uvm"]

# From `nvidia-ctk cdi generate`, in a release that leaves NVIDIA_VISIBLE_DEVICES alone.
TOOLKITS_SPEC = """---
cdiVersion: 0.5.0
kind: nvidia.com/gpu
devices:
    - name: {uuid}
      containerEdits:
        deviceNodes:
            - path: /dev/nvidia1
            - {{path: /dev/dri/card2, major: 226, minor: 2, fileMode: 432}}
containerEdits:
    deviceNodes:
        - path: /dev/nvidiactl
"""


def operators_spec(driver: str, gpus: int) -> str:
    """The GPU Operator's, for its own pods, with the driver of the simulated machine at `driver`.

    The simulator has no device nodes, so each is the host's /dev/null.
    """
    nodes = [*(f"/dev/nvidia{minor}" for minor in range(gpus)), *CONTROL_NODES]
    nodes.append("/dev/nvidia-caps/nvidia-cap1")  # which lets its holder configure MIG
    mounts = {f"/usr/lib/{name}": name for name in ("libcuda.so.1", "libnvidia-ml.so.1")}
    mounts |= {
        f"/usr/bin/nvidia-cuda-mps-{n}": f"nvidia-cuda-mps-{n}" for n in ("control", "server")
    }
    mounts |= {f"/usr/{name}/gpuslice-sim.link": "." for name in ("lib", "bin")}
    node_list = ", ".join(f"{{path: {path}, hostPath: /dev/null}}" for path in nodes)
    mount_list = ", ".join(
        f"{{hostPath: {driver}/{source}, containerPath: {path}, options: [bind]}}"
        for path, source in mounts.items()
    )
    return f"""---
cdiVersion: 0.5.0
kind: management.nvidia.com/gpu
devices:
    - name: all
      containerEdits:
        deviceNodes: [{node_list}]
containerEdits:
    env:
        - NVIDIA_VISIBLE_DEVICES=void
    hooks:
        - {{hookName: createContainer, path: /bin/true, args: ["true", "595"], timeout: 60}}
    mounts: [{mount_list}]
"""
