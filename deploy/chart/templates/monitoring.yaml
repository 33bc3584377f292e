{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "moeserve.metadata" (dict "root" . "labels" $monitoring.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "moeserve.serverLabels" . | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics, interval: {{ quote $monitoring.serviceMonitor.interval }}}
{{- end }}
{{- if $monitoring.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "moeserve.metadata" (dict "root" . "labels" $monitoring.alerts.labels) | nindent 2 }}
spec:
  {{- /* Each release watches only itself, or two would raise every alert twice. */}}
  {{- .Files.Get "monitoring/alerts.yaml" | replace `job=~".*moeserve.*"` (include "moeserve.series" .) | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "moeserve.metadata" (dict "root" . "suffix" "-dashboard" "labels" $monitoring.dashboard.labels) | nindent 2 }}
data:
  moeserve.json: |
    {{- .Files.Get "monitoring/dashboard.json" | nindent 4 }}
{{- end }}
