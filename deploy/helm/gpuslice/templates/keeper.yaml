# The MPS daemons live in this pod, and their clients die with them. So an upgrade leaves it alone.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-keeper
  labels: {{- include "gpuslice.labels" (list . "keeper") | nindent 4 }}
spec:
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {{- include "gpuslice.labels" (list . "keeper") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gpuslice.labels" (list . "keeper") | nindent 8 }}
      annotations: {{ .Values.podAnnotations | default dict | toJson }}
    spec:
      {{- include "gpuslice.pod" . | nindent 6 }}
      {{- include "gpuslice.affinity" (list . (list)) | nindent 6 }}
      containers:
        - name: keeper
          {{- include "gpuslice.image" . | nindent 10 }}
          command:
            - gpuslice-kubernetes
            - keeper
            - --directory={{ .Values.hostPaths.plugin }}
            - --host-root=/host
            - --own-shm=/dev/shm
          env:
            {{- include "gpuslice.stateVariable" . | nindent 12 }}
            {{- include "gpuslice.driverVariables" . | nindent 12 }}
          securityContext: {privileged: true}
          resources: {{ toJson .Values.resources.keeper }}
          volumeMounts:
            {{- include "gpuslice.stateMount" . | nindent 12 }}
            {{- include "gpuslice.pluginMount" . | nindent 12 }}
            {{- include "gpuslice.cdiMount" . | nindent 12 }}
            - {name: shm, mountPath: /dev/shm}
      volumes: {{- include "gpuslice.volumes" . | nindent 8 }}
