{{- /*
A DaemonSet for each file of the configuration. As with NVIDIA's plugin, a node's label names its
file, and other nodes have the default.
*/}}
{{- $label := "nvidia.com/device-plugin.config" }}
{{- $configs := include "gpuslice.config" . | fromJson }}
{{- $named := without $configs.keys $configs.default | sortAlpha }}
{{- $dra := eq (toString .Values.driver) "dra" }}
{{- $sockets := $dra | ternary (list "plugins_registry") (list "device-plugins" "pod-resources") }}
{{- range $key := prepend $named $configs.default | compact }}
{{- with $ }}
{{- $config := printf "/etc/gpuslice/%s" $key }}
{{- $name := .Release.Name }}
{{- $labels := include "gpuslice.labels" (list . "node") | fromYaml }}
{{- $nodes := list }}
{{- if ne $key $configs.default }}
{{- $name = printf "%s-%s-%s" $name (regexReplaceAll "[^a-z0-9]+" (lower $key) "-") (sha256sum $key | trunc 6) }}
{{- $_ := set $labels "gpuslice.io/config" $key }}
{{- $nodes = list (dict "key" $label "operator" "In" "values" (list $key)) }}
{{- else if $named }}
{{- $nodes = list (dict "key" $label "operator" "NotIn" "values" $named) }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{ toJson $labels }}
  template:
    metadata:
      labels: {{ toJson $labels }}
      annotations: {{ merge (dict) (.Values.podAnnotations | default dict) (dict "kubectl.kubernetes.io/default-container" "agent") | toJson }}
    spec:
      {{- include "gpuslice.pod" . | nindent 6 }}
      {{- include "gpuslice.affinity" (list . $nodes) | nindent 6 }}
      {{- if $dra }}
      serviceAccountName: {{ .Release.Name }}
      {{- end }}
      containers:
        - name: agent
          {{- include "gpuslice.image" . | nindent 10 }}
          command: [gpusliced, --config, {{ $config | quote }}]
          env: # With no GPUSLICE_STATE_DIR, it keeps what must outlast a reboot in /var/lib/gpuslice.
            {{- include "gpuslice.driverVariables" . | nindent 12 }}
            - {name: GPUSLICE_MPS_KEEPER, value: /run/gpuslice/keeper.sock}
          securityContext: {privileged: true}
          resources: {{ toJson .Values.resources.agent }}
          volumeMounts:
            {{- include "gpuslice.stateMount" . | nindent 12 }}
            - {name: plugin, mountPath: /var/lib/gpuslice}
            - {name: shm, mountPath: /dev/shm}
            - {name: config, mountPath: /etc/gpuslice, readOnly: true}
          readinessProbe:
            exec: {command: [gpuslice, ready, --config, {{ $config | quote }}]}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 1
          # Not `ready`: an agent that is waiting for pods to end is alive, and needs no restart.
          livenessProbe:
            exec: {command: [gpuslice, ls]}
            initialDelaySeconds: 30
            periodSeconds: 30
            timeoutSeconds: 25
        - name: {{ $dra | ternary "dra" "plugin" }}
          {{- include "gpuslice.image" . | nindent 10 }}
          command:
            - gpuslice-kubernetes
            - {{ $dra | ternary "dra" "plugin" }}
            - --directory={{ .Values.hostPaths.plugin }}
            - --host-root=/host
            - --kubelet-directory=/kubelet
            - --mps-shm={{ .Values.hostPaths.mpsShm }}
            {{- if and $dra .Values.oldestScheduler }}
            - --oldest-scheduler={{ .Values.oldestScheduler }}
            {{- end }}
          env: {{- include "gpuslice.stateVariable" . | nindent 12 }}
          securityContext: {{ toJson .Values.pluginSecurityContext }}
          resources: {{ toJson .Values.resources.plugin }}
          volumeMounts:
            {{- include "gpuslice.stateMount" . | nindent 12 }}
            {{- include "gpuslice.pluginMount" . | nindent 12 }}
            {{- include "gpuslice.cdiMount" . | nindent 12 }}
            {{- if .Values.hostPaths.staticCdi }}
            - {name: static-cdi, mountPath: /host/etc/cdi, readOnly: true}
            {{- end }}
            {{- range $sockets }}
            - {name: {{ kebabcase . }}, mountPath: /kubelet/{{ . }}}
            {{- end }}
            {{- if $dra }}
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
            {{- else }}
            # For passDeviceSpecs, to see which device nodes the host or its driver's container has.
            - {name: dev, mountPath: /host/dev, readOnly: true}
            - {name: driver, mountPath: /host/run/nvidia, readOnly: true}
            {{- end }}
        {{- if .Values.metrics.enabled }}
        - name: metrics
          {{- include "gpuslice.image" . | nindent 10 }}
          command: [gpuslice, metrics, "--listen=:{{ .Values.metrics.port }}"]
          env: {{- include "gpuslice.stateVariable" . | nindent 12 }}
          ports: [{name: metrics, containerPort: {{ .Values.metrics.port }}}]
          # The agent tells any user what `ls` shows, and nothing else is needed.
          securityContext: {{ merge (dict "runAsUser" 65534 "runAsGroup" 65534) (deepCopy .Values.pluginSecurityContext) | toJson }}
          resources: {{ toJson .Values.resources.metrics }}
          volumeMounts: {{- include "gpuslice.stateMount" . | nindent 12 }}
        {{- end }}
      volumes:
        {{- include "gpuslice.volumes" . | nindent 8 }}
        - {name: config, configMap: {name: {{ quote $configs.name }}}}
        {{- with .Values.hostPaths.staticCdi }}
        - {name: static-cdi, hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}}
        {{- end }}
        {{- range $sockets }}
        - {name: {{ kebabcase . }}, hostPath: {path: {{ printf "%s/%s" $.Values.hostPaths.kubelet . | quote }}, type: Directory}}
        {{- end }}
        {{- if $dra }}
        - name: token # for the driver's container alone
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
        {{- else }}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        - {name: driver, hostPath: {path: /run/nvidia, type: DirectoryOrCreate}}
        {{- end }}
{{- end }}
{{- end }}
