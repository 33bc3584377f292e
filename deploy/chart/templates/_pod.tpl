{{/* A pod that holds ranks. Takes the root and a component: server, prefill, or worker for the nodes without an API. */}}
{{- define "moeserve.pod" -}}
{{- $root := .root -}}
{{- $values := $root.Values -}}
metadata:
  {{- $labels := include "moeserve.labels" $root | fromYaml }}
  labels:
    {{- merge $labels (dict "app.kubernetes.io/component" .component) $values.podLabels | toYaml | nindent 4 }}
  annotations:
    checksum/secrets: {{ toJson $values.secrets | sha256sum | quote }}
    {{- with $values.podAnnotations }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- include "moeserve.podBasics" $root | nindent 2 }}
  terminationGracePeriodSeconds: {{ add $values.drain.delaySeconds $values.drain.timeoutSeconds 15 }}
  {{- $placement := pick $values "nodeSelector" "affinity" "topologySpreadConstraints" }}
  {{- range $key, $value := merge $placement (pick $values "priorityClassName" "runtimeClassName") }}
  {{- if $value }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
  {{- end }}
  tolerations:
    {{- if $values.gpu.enabled }}
    - {key: {{ quote $values.gpu.resource }}, operator: Exists, effect: NoSchedule}
    {{- end }}
    {{- range $values.tolerations }}
    - {{ toJson . }}
    {{- end }}
  containers:
    - name: moeserve
      {{- include "moeserve.container" $root | nindent 6 }}
      {{- if ne .component "worker" }}
      {{- include "moeserve.portsAndProbes" $root | nindent 6 }}
      {{- end }}
  volumes:
    {{- range $name, $cache := $values.caches }}
    - name: {{ $name }}
      {{- $claim := dict "claimName" (printf "%s-%s" (include "moeserve.name" $root) $name) }}
      {{- $cache.volume | default (dict "persistentVolumeClaim" $claim) | toYaml | nindent 6 }}
    {{- end }}
    - {name: tmp, emptyDir: {}}
    - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ quote $values.sharedMemory }}}}
    {{- range $values.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}

{{- define "moeserve.container" -}}
{{ include "moeserve.image" . }}
command: [moeserve, serve]
args:
  {{- include "moeserve.flags" . | nindent 2 }}
  {{- range .Values.args }}
  - {{ quote . }}
  {{- end }}
env:
  {{- include "moeserve.secretVariable" (list . "apiKey" "VLLM_API_KEY") | nindent 2 }}
  {{- include "moeserve.secretVariable" (list . "hfToken" "HF_TOKEN") | nindent 2 }}
  {{- if .Values.split.enabled }}
  - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  {{- end }}
  {{- if not .Values.gpu.enabled }}
  # torch would start a thread for each core of the node.
  - {name: OMP_NUM_THREADS, valueFrom: {resourceFieldRef: {resource: requests.cpu}}}
  {{- end }}
  {{- range $name, $value := .Values.multiNode.nccl }}
  - {name: {{ $name }}, value: {{ quote $value }}}
  {{- end }}
  {{- range .Values.env }}
  - {{ toJson . }}
  {{- end }}
{{- with .Values.envFrom }}
envFrom: {{ toJson . }}
{{- end }}
resources:
  {{- include "moeserve.resources" . | nindent 2 }}
securityContext:
  {{- $context := include "moeserve.securityContext" . | fromYaml }}
  {{- with .Values.multiNode.rdma }}
  {{- if and .resources .lockMemory }}
  {{- /* Kubernetes makes an added capability effective only for user 0. */}}
  {{- $_ := set $context.capabilities "add" (list "IPC_LOCK") }}
  {{- $_ := set $context "runAsUser" 0 }}
  {{- $_ := set $context "runAsNonRoot" false }}
  {{- end }}
  {{- end }}
  {{- toYaml $context | nindent 2 }}
{{- /* Workers wait too, because SIGTERM to any node drains all of them. */}}
{{- with .Values.drain.delaySeconds }}
lifecycle:
  preStop:
    sleep: {seconds: {{ int . }}}
{{- end }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: models, mountPath: /cache/models}
  - {name: kernels, mountPath: /cache/kernels}
  - {name: tmp, mountPath: /tmp}
  - {name: shm, mountPath: /dev/shm}
  {{- range .Values.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "moeserve.flags" -}}
{{- $parallel := .Values.parallel -}}
- {{ printf "--model=%s" .Values.model | quote }}
- --device={{ .Values.gpu.enabled | ternary "cuda" "cpu" }}
- --host=0.0.0.0
- --port={{ int .Values.ports.http }}
- --grpc-port={{ int .Values.ports.grpc }}
- --log-format=json
- --startup-timeout={{ int .Values.probes.startupSeconds }}
- --shutdown-timeout={{ int .Values.drain.timeoutSeconds }}
- --data-parallel-size={{ int $parallel.data }}
- --tensor-parallel-size={{ int $parallel.tensor }}
{{- if $parallel.expert }}
- --enable-expert-parallel
{{- end }}
{{- if .Values.split.enabled }}
{{- $connector := dict "kv_connector" "NixlConnector" "kv_role" (.kvRole | default "kv_consumer") }}
- {{ print "--kv-transfer-config=" (toJson $connector) | quote }}
- --kv-transfer-host=$(POD_IP)
- --kv-transfer-peers
{{- range .Values.split.peers }}
- {{ quote . }}
{{- end }}
{{- end }}
{{- if gt (int $parallel.nodes) 1 }}
- --nnodes=$(LWS_GROUP_SIZE)
- --node-rank=$(LWS_WORKER_INDEX)
- --master-addr=$(LWS_LEADER_ADDRESS)
- --master-port={{ int .Values.multiNode.port }}
- --join-timeout={{ int .Values.probes.startupSeconds }}
{{- end }}
{{- end }}

{{/* The deadline covers the old pod's drain, the image's pull, and the start. */}}
{{- define "moeserve.rollout" -}}
progressDeadlineSeconds: {{ add .Values.drain.delaySeconds .Values.drain.timeoutSeconds 600 .Values.probes.startupSeconds }}
strategy:
  type: RollingUpdate
  rollingUpdate:
    {{- toYaml .Values.rollout | nindent 4 }}
{{- end }}

{{- define "moeserve.portsAndProbes" -}}
ports:
  - {name: http, containerPort: {{ int .Values.ports.http }}}
  - {name: grpc, containerPort: {{ int .Values.ports.grpc }}}
startupProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: {{ div (add .Values.probes.startupSeconds 4) 5 }}
livenessProbe:
  httpGet: {path: /live, port: http}
  {{- toYaml .Values.probes.liveness | nindent 2 }}
readinessProbe:
  httpGet: {path: /ready, port: http}
  {{- toYaml .Values.probes.readiness | nindent 2 }}
{{- end }}

{{- define "moeserve.resources" -}}
{{- $devices := deepCopy .Values.multiNode.rdma.resources -}}
{{- if .Values.gpu.enabled -}}
{{- $parallel := .Values.parallel -}}
{{- $_ := set $devices .Values.gpu.resource (div (mul $parallel.data $parallel.tensor) $parallel.nodes) -}}
{{- end -}}
{{- merge (dict "limits" $devices) (.Values.resources | default dict | deepCopy) | toYaml -}}
{{- end }}

{{/* The rest is shared with the load test's pod. */}}

{{- define "moeserve.podBasics" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- with .Values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "moeserve.image" -}}
{{- $image := .Values.image -}}
{{- $tag := printf ":%s" ($image.tag | default .Chart.AppVersion) -}}
image: {{ print $image.repository (empty $image.digest | ternary $tag (print "@" $image.digest)) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{- define "moeserve.securityContext" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes the root, an entry of `secrets`, and the variable's name. Gives nothing for an unset secret. */}}
{{- define "moeserve.secretVariable" -}}
{{- $root := first . -}}
{{- $secret := get $root.Values.secrets (index . 1) -}}
{{- if or $secret.existingSecret $secret.value -}}
- name: {{ last . }}
  valueFrom:
    secretKeyRef:
      name: {{ $secret.existingSecret | default (include "moeserve.name" $root) | quote }}
      key: {{ quote $secret.key }}
{{- end -}}
{{- end }}
