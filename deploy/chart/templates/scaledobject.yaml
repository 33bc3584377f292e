{{- if .Values.keda.enabled }}
{{- $keda := .Values.keda }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "moeserve.metadata" (dict "root" .) | nindent 2 }}
spec:
  scaleTargetRef:
    {{- if gt (int .Values.parallel.nodes) 1 }}
    apiVersion: leaderworkerset.x-k8s.io/v1
    kind: LeaderWorkerSet
    name: {{ include "moeserve.name" . }}-lws
    {{- else }}
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "moeserve.name" . }}
    {{- end }}
  minReplicaCount: {{ int $keda.minReplicas }}
  maxReplicaCount: {{ int $keda.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ int $keda.scaleDownSeconds }}
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  {{- /* The queue alone would shed replicas whenever they keep up. */}}
  triggers:
    {{- $targets := dict "num_requests_waiting" $keda.waitingRequests "kv_cache_usage_perc" $keda.cacheUsage }}
    {{- range $series, $target := $targets }}
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "keda.prometheusAddress is needed." $keda.prometheusAddress | quote }}
        query: {{ printf "sum(avg_over_time(vllm:%s{%s}[1m]))" $series (include "moeserve.series" $) | quote }}
        threshold: {{ quote $target }}
      {{- with $keda.authenticationRef }}
        authModes: bearer
      authenticationRef: {name: {{ quote . }}}
      {{- end }}
    {{- end }}
{{- end }}
