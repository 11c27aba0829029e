{{- $class := .Values.deviceClass | default (dict "create" true "extendedResourceName" "nvidia.com/gpu") }}
{{- if and (eq (toString .Values.driver) "dra") $class.create }}
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.gpuslice.io
  labels: {{- include "gpuslice.labels" (list . "dra") | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.gpuslice.io' && device.attributes['gpu.gpuslice.io'].type == 'gpu'
  {{- with $class.extendedResourceName }}
  extendedResourceName: {{ quote . }}
  {{- end }}
---
# A class of their own, or a request for two GPUs could be given two instances, which no job can use.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig.gpuslice.io
  labels: {{- include "gpuslice.labels" (list . "dra") | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.gpuslice.io' && device.attributes['gpu.gpuslice.io'].type == 'mig'
---
# These mistakes never reach the driver. The scheduler would leave the pod pending with no reason,
# or round the amount up to one that nobody meant.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: claims.gpu.gpuslice.io
  labels: {{- include "gpuslice.labels" (list . "dra") | nindent 4 }}
spec:
  failurePolicy: Ignore # It only advises, and must not get in the way of other drivers' claims.
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaims, resourceclaimtemplates], operations: [CREATE]}
  variables:
    - name: amounts # for each request, those of each of its alternatives
      expression: >-
        (has(dyn(object.spec).spec) ? dyn(object.spec).spec : dyn(object.spec)).?devices.?requests.orValue([])
        .map(request, (has(request.exactly) ? [request.exactly] : request.firstAvailable)
          .filter(choice, choice.deviceClassName in ['gpu.gpuslice.io', 'mig.gpuslice.io'])
          .map(choice, choice.?capacity.?requests.orValue({})))
  validations:
    - expression: variables.amounts.all(choices, choices.all(asked, asked.all(name, name in ['memory', 'compute'])))
      message: the capacities of gpu.gpuslice.io are memory and compute
    - expression: >-
        variables.amounts.all(choices, choices.all(asked,
          !has(asked.memory) || !quantity(string(asked.memory)).isLessThan(quantity('1Mi'))))
      message: memory is in bytes unless it has a unit; write it as 4000Mi or 20Gi
    - expression: >-
        variables.amounts.all(choices, choices.all(asked,
          !has(asked.compute) || string(asked.compute).matches('^([0-9]{1,2}|100)$')))
      message: compute is a whole number of percent, up to 100
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: claims.gpu.gpuslice.io
  labels: {{- include "gpuslice.labels" (list . "dra") | nindent 4 }}
spec: {policyName: claims.gpu.gpuslice.io, validationActions: [Deny]}
{{- end }}
