{{- if or .Values.secrets.apiKey.value .Values.secrets.hfToken.value }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "moeserve.metadata" (dict "root" .) | nindent 2 }}
data:
  {{- range .Values.secrets }}
  {{- if .value }}
  {{ quote .key }}: {{ b64enc .value | quote }}
  {{- end }}
  {{- end }}
{{- end }}
