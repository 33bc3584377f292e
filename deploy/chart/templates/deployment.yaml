{{- if eq (int .Values.parallel.nodes) 1 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "moeserve.metadata" (dict "root" .) | nindent 2 }}
spec:
  {{- if not .Values.keda.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  {{- /* The old pod's drain, the image's pull, and the start. */}}
  progressDeadlineSeconds: {{ add .Values.drain.delaySeconds .Values.drain.timeoutSeconds 600 .Values.probes.startupSeconds }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      {{- toYaml .Values.rollout | nindent 6 }}
  selector:
    matchLabels:
      {{- include "moeserve.serverLabels" . | nindent 6 }}
  template:
    {{- include "moeserve.pod" (dict "root" . "component" "server") | nindent 4 }}
{{- end }}
