{{- range $name, $cache := .Values.caches }}
{{- if not $cache.volume }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "moeserve.metadata" (dict "root" $ "suffix" (print "-" $name)) | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep # a download can take hours
spec:
  accessModes: [{{ $cache.accessMode }}]
  {{- with $cache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote $cache.size }}}
{{- end }}
{{- end }}
