{{/* Takes the root context and a component's name. */}}
{{- define "gpuslice.labels" -}}
app.kubernetes.io/name: gpuslice
app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- define "gpuslice.image" -}}
image: {{ printf "%s:%s" (required "set image.repository to an image built from deploy/Dockerfile" .Values.image.repository) (toString (.Values.image.tag | default .Chart.AppVersion)) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* What both pods' specs have. MPS tells its clients apart by their PIDs on the host. */}}
{{- define "gpuslice.pod" -}}
hostPID: true
automountServiceAccountToken: false
terminationGracePeriodSeconds: 40
{{- range $key := list "imagePullSecrets" "runtimeClassName" "nodeSelector" "tolerations" "priorityClassName" }}
{{- with index $.Values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/*
Takes the root context, and requirements on a node's labels to add to the user's affinity.

The agent and MPS hold the driver open, so they leave a node whose driver the GPU Operator is about
to unload. The plugin goes when NVIDIA's would. That is before pods are evicted, and a pod with a
claim cannot end without its DRA driver, so that waits for a label that comes after the eviction.
*/}}
{{- define "gpuslice.affinity" -}}
{{- $leave := dict "gpu.deploy.device-plugin" (list "paused-for-mig-change") }}
{{- if eq (toString (index . 0).Values.driver) "dra" }}
{{- $_ := set $leave "gpu-driver-upgrade-state" (list "pod-restart-required") }}
{{- $_ := set $leave "gpu.deploy.dra-driver" (list "paused-for-driver-upgrade" "paused-for-mig-change") }}
{{- else }}
{{- $_ := set $leave "gpu.deploy.device-plugin" (list "paused-for-driver-upgrade" "paused-for-mig-change") }}
{{- end }}
{{- $required := index . 1 }}
{{- range $label, $values := $leave }}
{{- $required = append $required (dict "key" (print "nvidia.com/" $label) "operator" "NotIn" "values" $values) }}
{{- end }}
{{- $affinity := (index . 0).Values.affinity | default dict | deepCopy }}
{{- $nodes := $affinity.nodeAffinity | default dict }}
{{- $terms := dig "requiredDuringSchedulingIgnoredDuringExecution" "nodeSelectorTerms" (list (dict)) $nodes }}
{{- range $terms }}
{{- $_ := set . "matchExpressions" (concat (.matchExpressions | default list) $required) }}
{{- end }}
{{- $_ := set $nodes "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) -}}
affinity: {{ set $affinity "nodeAffinity" $nodes | toJson }}
{{- end }}

{{/*
What the values say of the agent's configuration, as JSON: the ConfigMap's `name`, the `files` to
put in it unless it is the user's, the `keys` that a node's label may choose from, and the key of
the `default` file, which may be empty.
*/}}
{{- define "gpuslice.config" -}}
{{- $config := .Values.config }}
{{- $result := dict "name" (print .Release.Name "-config") "files" dict "keys" list "default" .Values.configMap.key }}
{{- $nvidias := kindIs "map" $config | ternary $config dict | deepCopy }}
{{- if and $nvidias.create $nvidias.data }}{{/* The GPU Operator's devicePlugin.config. */}}
  {{- $nvidias = dict "map" $nvidias.data "default" $nvidias.default }}
{{- end }}
{{- $others := omit $nvidias "name" "map" "default" "fallbackStrategies" "create" "data" }}
{{- if and .Values.configMap.name $config }}
  {{- fail "set either config or configMap.name, not both" }}
{{- else if .Values.configMap.name }}
  {{- $_ := set $result "name" .Values.configMap.name }}
{{- else if and $nvidias.name $nvidias.map }}
  {{- fail "set either config.name or config.map, not both" }}
{{- else if and $nvidias.data (not $nvidias.name) }}
  {{- fail "config.data needs config.create=true" }}
{{- else if and $others (or $nvidias.name $nvidias.map) }}
  {{- fail (printf "config.%s belongs in one of the files" (keys $others | sortAlpha | first)) }}
{{- else if $nvidias.name }}
  {{- $_ := set $result "keys" (keys ((lookup "v1" "ConfigMap" .Release.Namespace $nvidias.name).data | default dict)) }}
  {{- $_ := set $result "name" $nvidias.name }}
  {{- $_ := set $result "default" (required "set config.default to the key of the file in that ConfigMap" $nvidias.default) }}
{{- else if $nvidias.map }}
  {{- $files := deepCopy $nvidias.map }}
  {{- $default := $nvidias.default | default "" }}
  {{- range $nvidias.fallbackStrategies | default (list "named" "single") }}
    {{- if $default }}
    {{- else if and (eq . "named") (hasKey $files "default") }}{{ $default = "default" }}
    {{- else if and (eq . "single") (eq (len $files) 1) }}{{ $default = keys $files | first }}
    {{- else if eq . "empty" }}{{ $default = "gpuslice-empty" }}{{ $_ := set $files $default "version: v1" }}
    {{- end }}
  {{- end }}
  {{- if and $default (not (hasKey $files $default)) }}
    {{- fail (printf "config.default is %q, but config.map has only %s" $default (keys $files | sortAlpha | join ", ")) }}
  {{- end }}
  {{- $_ := set $result "files" $files }}
  {{- $_ := set $result "keys" (keys $files) }}
  {{- $_ := set $result "default" $default }}
{{- else if $nvidias.default }}
  {{- fail "config.default needs config.map or config.name" }}
{{- else }}
  {{- if $nvidias }}{{ $config = $others }}{{ end }}
  {{- $usual := eq (toString .Values.driver) "dra" | ternary "gpuslice: {mode: isolated, mps: {multiUser: true, keepUp: true}}" "version: v1" }}
  {{- $_ := set $result.files .Values.configMap.key ($config | default $usual) }}
{{- end }}
{{- toJson $result }}
{{- end }}

{{- define "gpuslice.volumes" -}}
- {name: cdi, hostPath: {path: {{ .Values.hostPaths.cdi | default "/var/run/cdi" | quote }}, type: DirectoryOrCreate}}
- {name: state, hostPath: {path: /run/gpuslice, type: DirectoryOrCreate}}
- {name: plugin, hostPath: {path: {{ .Values.hostPaths.plugin | quote }}, type: DirectoryOrCreate}}
- {name: shm, hostPath: {path: {{ .Values.hostPaths.mpsShm | quote }}, type: DirectoryOrCreate}}
{{- end }}

{{- define "gpuslice.stateVariable" -}}
- {name: GPUSLICE_STATE_DIR, value: /run/gpuslice}
{{- end }}

{{- define "gpuslice.driverVariables" -}}
- {name: NVIDIA_VISIBLE_DEVICES, value: all}
- {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
{{- end }}

{{/* The paths of the host are given to kubelet and to pods, so they are the same in here. */}}
{{- define "gpuslice.stateMount" -}}
- {name: state, mountPath: /run/gpuslice}
{{- end }}

{{- define "gpuslice.pluginMount" -}}
- {name: plugin, mountPath: {{ .Values.hostPaths.plugin | quote }}}
{{- end }}

{{- define "gpuslice.cdiMount" -}}
- {name: cdi, mountPath: /host/var/run/cdi}
{{- end }}
