{{- if .Values.inferencePool.enabled }}
{{- $pool := .Values.inferencePool }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "moeserve.metadata" (dict "root" .) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "moeserve.serverLabels" . | nindent 6 }}
  targetPorts:
    - number: {{ get .Values.ports $pool.protocol | int }}
  {{- if eq $pool.protocol "grpc" }}
  appProtocol: kubernetes.io/h2c
  {{- end }}
  endpointPickerRef:
    name: {{ required "inferencePool.endpointPicker.name is needed." $pool.endpointPicker.name | quote }}
    port: {number: {{ int $pool.endpointPicker.port }}}
    failureMode: {{ $pool.endpointPicker.failureMode }}
{{- with $pool.gateways }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "moeserve.metadata" (dict "root" $) | nindent 2 }}
spec:
  parentRefs:
    {{- toYaml . | nindent 4 }}
  rules:
    - backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: {{ include "moeserve.name" $ }}}
      timeouts: {request: 0s} # a gateway's default would cut long replies
{{- end }}
{{- end }}
