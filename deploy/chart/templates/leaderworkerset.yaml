{{- if gt (int .Values.parallel.nodes) 1 }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  {{- /* Its controller makes a headless Service of the same name, which must not be ours. */}}
  {{- include "moeserve.metadata" (dict "root" . "suffix" "-lws") | nindent 2 }}
spec:
  {{- if not .Values.keda.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  startupPolicy: LeaderCreated # the leader is not ready until the workers have joined
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration:
      {{- toYaml .Values.rollout | nindent 6 }}
  leaderWorkerTemplate:
    size: {{ int .Values.parallel.nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      {{- include "moeserve.pod" (dict "root" . "component" "server") | nindent 6 }}
    workerTemplate:
      {{- include "moeserve.pod" (dict "root" . "component" "worker") | nindent 6 }}
{{- end }}
