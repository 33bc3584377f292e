apiVersion: v1
kind: Service
metadata:
  {{- include "moeserve.metadata" (dict "root" . "labels" (include "moeserve.serverLabels" . | fromYaml)) | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "moeserve.serverLabels" . | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.ports.http }}, targetPort: http, appProtocol: http}
    - {name: grpc, port: {{ int .Values.ports.grpc }}, targetPort: grpc, appProtocol: kubernetes.io/h2c}
