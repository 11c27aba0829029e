{{- $config := include "gpuslice.config" . | fromJson }}
{{- with $config.files }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $config.name }}
  labels: {{- include "gpuslice.labels" (list $ "node") | nindent 4 }}
data:
  {{- range $key, $file := . }}
  {{ quote $key }}: {{ kindIs "string" $file | ternary $file (toYaml $file) | toJson }}
  {{- end }}
{{- end }}
