{{- /* Prefill workers and a router. The release's usual servers are the decode workers. */}}
{{- if .Values.split.enabled }}
{{- $split := .Values.split }}
{{- $values := deepCopy .Values }}
{{- $_ := set $values "args" (concat .Values.args $split.prefill.args) }}
{{- range $key, $value := $split.prefill.parallel }}
{{- $_ := set $values.parallel $key $value }}
{{- end }}
{{- $prefill := dict "Values" $values "Release" .Release "Chart" .Chart "kvRole" "kv_producer" }}
{{- $router := print (include "moeserve.name" .) "-router" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "moeserve.metadata" (dict "root" . "suffix" "-prefill") | nindent 2 }}
spec:
  replicas: {{ int $split.prefill.replicas }}
  {{- include "moeserve.rollout" . | nindent 2 }}
  selector:
    matchLabels:
      {{- include "moeserve.componentLabels" (list . "prefill") | nindent 6 }}
  template:
    {{- include "moeserve.pod" (dict "root" $prefill "component" "prefill") | nindent 4 }}
---
{{- /* Only for scraping: it has the labels that the ServiceMonitor selects. */}}
apiVersion: v1
kind: Service
metadata:
  {{- include "moeserve.metadata" (dict "root" . "suffix" "-prefill" "labels" (include "moeserve.serverLabels" . | fromYaml)) | nindent 2 }}
spec:
  selector:
    {{- include "moeserve.componentLabels" (list . "prefill") | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.ports.http }}, targetPort: http, appProtocol: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "moeserve.metadata" (dict "root" . "suffix" "-router") | nindent 2 }}
spec:
  replicas: {{ int $split.router.replicas }}
  selector:
    matchLabels:
      {{- include "moeserve.componentLabels" (list . "router") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "moeserve.labels" . | nindent 8 }}
        app.kubernetes.io/component: router
    spec:
      {{- $account := dict "serviceAccountName" $router "automountServiceAccountToken" true }}
      {{- merge $account (include "moeserve.podBasics" . | fromYaml) | toYaml | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.drain.delaySeconds .Values.drain.timeoutSeconds }}
      containers:
        - name: router
          {{- include "moeserve.image" . | nindent 10 }}
          command: [vllm-router]
          args:
            - --host=0.0.0.0
            - --port={{ int .Values.ports.http }}
            - --vllm-pd-disaggregation
            - --service-discovery
            - --service-discovery-namespace={{ .Release.Namespace }}
            - --service-discovery-port={{ int .Values.ports.http }}
            {{- range $role, $component := dict "prefill" "prefill" "decode" "server" }}
            - --{{ $role }}-selector
            {{- range $key, $value := include "moeserve.componentLabels" (list $ $component) | fromYaml }}
            - {{ printf "%s=%s" $key $value | quote }}
            {{- end }}
            {{- end }}
            {{- range $split.router.args }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ int .Values.ports.http }}}
          readinessProbe:
            tcpSocket: {port: http}
          {{- with .Values.drain.delaySeconds }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ int . }}}
          {{- end }}
          resources:
            {{- toYaml $split.router.resources | nindent 12 }}
          securityContext:
            {{- include "moeserve.securityContext" . | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "moeserve.metadata" (dict "root" . "suffix" "-router") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "moeserve.componentLabels" (list . "router") | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.ports.http }}, targetPort: http, appProtocol: http}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "moeserve.metadata" (dict "root" . "suffix" "-router") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "moeserve.metadata" (dict "root" . "suffix" "-router") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "moeserve.metadata" (dict "root" . "suffix" "-router") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $router }}}
subjects:
  - {kind: ServiceAccount, name: {{ $router }}, namespace: {{ quote .Release.Namespace }}}
{{- if and .Values.networkPolicy.enabled .Values.networkPolicy.from }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "moeserve.metadata" (dict "root" . "suffix" "-router") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "moeserve.componentLabels" (list . "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "moeserve.releaseLabels" . | nindent 14 }}
        {{- toYaml .Values.networkPolicy.from | nindent 8 }}
{{- end }}
{{- end }}
