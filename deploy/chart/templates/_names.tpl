{{/* Always holds "moeserve", by which the alerts find its job. Short enough for a LeaderWorkerSet's suffixes. */}}
{{- define "moeserve.name" -}}
{{- $release := .Release.Name | replace "." "-" -}}
{{- if gt (len $release) 32 -}}
{{- $release = printf "%s-%s" (trunc 25 $release) (sha256sum $release | trunc 6) -}}
{{- end -}}
{{- contains "moeserve" $release | ternary $release (printf "%s-moeserve" $release) -}}
{{- end }}

{{- define "moeserve.releaseLabels" -}}
app.kubernetes.io/name: moeserve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "moeserve.labels" -}}
{{ include "moeserve.releaseLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes the root, and optionally a suffix for the name and more labels. */}}
{{- define "moeserve.metadata" -}}
name: {{ include "moeserve.name" .root }}{{ .suffix }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- merge (include "moeserve.labels" .root | fromYaml) (.labels | default dict) | toYaml | nindent 2 }}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "moeserve.componentLabels" -}}
{{ include "moeserve.releaseLabels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The pods that answer requests. */}}
{{- define "moeserve.serverLabels" -}}
{{ include "moeserve.componentLabels" (list . "server") }}
{{- end }}

{{/* The pods that hold ranks. */}}
{{- define "moeserve.rankSelector" -}}
matchLabels:
  {{- include "moeserve.releaseLabels" . | nindent 2 }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: [server, worker, prefill]}
{{- end }}

{{/* The release's series, as the ServiceMonitor labels them. */}}
{{- define "moeserve.series" -}}
namespace="{{ .Release.Namespace }}",job="{{ include "moeserve.name" . }}"
{{- end }}
