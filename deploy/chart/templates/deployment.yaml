{{- if eq (int .Values.parallel.nodes) 1 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "moeserve.metadata" (dict "root" .) | nindent 2 }}
spec:
  {{- if not .Values.keda.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  {{- include "moeserve.rollout" . | nindent 2 }}
  selector:
    matchLabels:
      {{- include "moeserve.serverLabels" . | nindent 6 }}
  template:
    {{- include "moeserve.pod" (dict "root" . "component" "server") | nindent 4 }}
{{- end }}
