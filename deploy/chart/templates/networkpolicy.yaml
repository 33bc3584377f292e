{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "moeserve.metadata" (dict "root" .) | nindent 2 }}
spec:
  podSelector:
    {{- include "moeserve.rankSelector" . | nindent 4 }}
  policyTypes: [Ingress{{ if $policy.egress }}, Egress{{ end }}]
  ingress:
    - ports:
        - port: {{ int .Values.ports.http }}
        - port: {{ int .Values.ports.grpc }}
      {{- with $policy.from }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    # NCCL and gloo choose their own ports. This also admits the load test.
    - from:
        - podSelector:
            matchLabels:
              {{- include "moeserve.releaseLabels" . | nindent 14 }}
  {{- with $policy.egress }}
  egress:
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
    - to:
        - podSelector:
            {{- include "moeserve.rankSelector" $ | nindent 12 }}
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
