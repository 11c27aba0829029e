"""As much of kubelet as a device plugin can see, for tests that need exact timing."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # The tests fork only to exec.

import grpc
from google.protobuf import descriptor_pb2, message_factory
from support import ROOT, wait_until


@functools.cache
def _messages() -> dict[str, Any]:
    with tempfile.NamedTemporaryFile() as output:
        command = ["protoc", f"-o{output.name}", "device_plugin.proto", "pod_resources.proto"]
        subprocess.run(command, cwd=ROOT / "src/kubernetes/plugin", check=True)
        files = descriptor_pb2.FileDescriptorSet.FromString(output.read()).file
    return {name.split(".")[-1]: kind for name, kind in message_factory.GetMessages(files).items()}


def _encode(kind: str, **fields: Any) -> bytes:
    return _messages()[kind](**fields).SerializeToString()


def _decode(kind: str, data: bytes) -> Any:
    return _messages()[kind].FromString(data)


class Refused(Exception):
    pass


@dataclass
class Container:
    pod: str
    resource: str
    ids: list[str]
    env: dict[str, str]
    mounts: dict[str, str]  # the host's path for each of the container's
    answer: Any = None  # all of what the plugin said


class Kubelet:
    def __init__(self, directory: Path) -> None:
        self._sockets = directory / "device-plugins"
        self._lister = directory / "pod-resources"
        self._sockets.mkdir(parents=True)
        self._lister.mkdir()
        self.containers: list[Container] = []
        self.history: list[tuple[str, int]] = []  # each list's resource, and its healthy IDs
        self.listings_to_refuse = 0
        self.start()

    def start(self) -> None:
        self.devices: dict[str, dict[str, str]] = {}
        self._channels: dict[str, grpc.Channel] = {}
        self._server = grpc.server(ThreadPoolExecutor(4))
        for service, method, answer in [
            ("v1beta1.Registration", "Register", self._register),
            ("v1.PodResourcesLister", "List", self._list),
        ]:
            handlers = {method: grpc.unary_unary_rpc_method_handler(answer)}
            self._server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(service, handlers)]
            )
        for place in self._sockets, self._lister:
            self._server.add_insecure_port(f"unix:{place}/kubelet.sock")
        self._server.start()

    def stop(self) -> None:
        self._server.stop(0).wait()
        self.hang_up()
        for socket in self._sockets.iterdir():
            socket.unlink(missing_ok=True)

    def hang_up(self) -> None:
        for resource in list(self._channels):
            self._channels.pop(resource).close()
            wait_until(lambda name=resource: name not in self.devices, "its stream to end")

    def _register(self, data: bytes, _: Any) -> bytes:
        request = _decode("RegisterRequest", data)
        resource = request.resource_name
        options = [("grpc.use_local_subchannel_pool", 1)]
        channel = grpc.insecure_channel(f"unix:{self._sockets}/{request.endpoint}", options)
        self._channels[resource] = channel
        threading.Thread(target=self._watch, args=(resource, channel), daemon=True).start()
        return b""

    def _watch(self, resource: str, channel: grpc.Channel) -> None:
        with contextlib.suppress(grpc.RpcError, ValueError):
            for data in channel.unary_stream("/v1beta1.DevicePlugin/ListAndWatch")(b""):
                self.devices[resource] = {
                    d.id: d.health for d in _decode("DeviceList", data).devices
                }
                self.history.append((resource, len(self.healthy(resource))))
        if self._channels.get(resource, channel) is channel:
            self.devices.pop(resource, None)

    def _list(self, _: bytes, context: grpc.ServicerContext) -> bytes:
        if self.listings_to_refuse:
            self.listings_to_refuse -= 1
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "rejected by rate limit")

        def pod(held: Container) -> dict[str, Any]:
            devices = [{"resource_name": held.resource, "ids": [one]} for one in held.ids]
            containers = [{"name": "main", "devices": devices}]
            return {"name": held.pod, "namespace": "team", "containers": containers}

        return _encode("ListResponse", pods=[pod(held) for held in self.containers])

    def _call(self, resource: str, method: str, request: bytes) -> bytes:
        stub = self._channels[resource].unary_unary(f"/v1beta1.DevicePlugin/{method}")
        try:
            return stub(request, timeout=60)
        except grpc.RpcError as error:
            raise Refused(error.details()) from None

    def healthy(self, resource: str) -> set[str]:
        return {
            one for one, health in self.devices.get(resource, {}).items() if health == "Healthy"
        }

    def free(self, resource: str) -> set[str]:
        held = (c.ids for c in self.containers if c.resource == resource)
        return self.healthy(resource).difference(*held)

    def admit(self, pod: str, resource: str, count: int = 1, ids: Any = None) -> Container:
        if ids is None:
            wanted = {"available": self.free(resource), "size": count}
            request = _encode("PreferenceRequest", containers=[wanted])
            answer = self._call(resource, "GetPreferredAllocation", request)
            ids = list(_decode("ContainerList", answer).containers[0].ids)
            assert len(ids) == count and set(ids) <= wanted["available"]
        answer = self._call(
            resource, "Allocate", _encode("ContainerList", containers=[{"ids": ids}])
        )
        fittings = _decode("AllocateResponse", answer).containers[0]
        mounts = {mount.container_path: mount.host_path for mount in fittings.mounts}
        self.containers.append(Container(pod, resource, ids, dict(fittings.envs), mounts, fittings))
        return self.containers[-1]

    def prepare(self, container: Container) -> None:
        self._call(container.resource, "PreStartContainer", _encode("Ids", ids=container.ids))
