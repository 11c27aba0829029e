image:
  repository: "" # Required: where you pushed the image of deploy/Dockerfile.
  tag: "" # The chart's appVersion if empty.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# How pods get GPUs: "plugin", the device plugin, or "dra", the DRA driver (Kubernetes 1.36).
driver: plugin
# For the DRA driver. Set it to "1.34" before you upgrade a cluster from that version, until every
# scheduler has been upgraded: see docs/reference/dra.md#versions.
oldestScheduler: ""
# For the DRA driver. A cluster has one such class, so only one release can create it.
deviceClass:
  create: true
  extendedResourceName: nvidia.com/gpu # A limit on this gets whole GPUs. "" for none.

# The agent's configuration, as YAML or as the text of a file (--set-file config=FILE). NVIDIA's
# device plugin's file will do, and so will its chart's config.map, config.default and config.name.
# With none, the plugin offers GPUs whole, and the DRA driver offers both modes.
config:
# Or a ConfigMap that you manage yourself, and the key of the file in it.
configMap:
  name: ""
  key: config.yaml

# Set it to NVIDIA's, usually "nvidia", unless that is the nodes' default runtime.
runtimeClassName: ""
# Choose the nodes that have GPUs: on any other the agent exits, saying that it found no driver.
nodeSelector: {}
affinity: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
priorityClassName: system-node-critical
podAnnotations: {}
resources: {agent: {}, plugin: {}, metrics: {}, keeper: {}} # "plugin" is the DRA driver's too.

# Where SELinux is enforcing, the plugin needs `seLinuxOptions: {type: spc_t}` as well.
pluginSecurityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  readOnlyRootFilesystem: true

metrics:
  enabled: true
  port: 9835

hostPaths:
  kubelet: /var/lib/kubelet
  plugin: /var/lib/gpuslice # Pods load a library from here, so it must not be mounted noexec.
  mpsShm: /dev/shm/gpuslice # Uninstalling empties it, so its name must start with "gpuslice".
  cdi: /var/run/cdi # Where the container runtime reads the CDI specs that are made at run time.
  staticCdi: "" # Set it to /etc/cdi if NVIDIA's spec is there instead.
