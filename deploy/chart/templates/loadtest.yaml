{{- if .Values.loadTest.enabled }}
{{- $name := include "moeserve.name" . }}
{{- $grpc := regexMatch `--backend[= ]grpc` (join " " .Values.loadTest.args) }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- /* A Job cannot be changed, so each revision has its own. */}}
  {{- include "moeserve.metadata" (dict "root" . "suffix" (print "-load-" .Release.Revision)) | nindent 2 }}
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        {{- include "moeserve.labels" . | nindent 8 }}
        app.kubernetes.io/component: load-test
    spec:
      {{- include "moeserve.podBasics" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: load-test
          {{- include "moeserve.image" . | nindent 10 }}
          command: [moeserve, bench, serve]
          args:
            {{- if $grpc }}
            - --base-url=grpc://{{ $name }}:{{ int .Values.ports.grpc }}
            - --metrics-url=http://{{ $name }}:{{ int .Values.ports.http }}/metrics
            {{- else if .Values.split.enabled }}
            - --base-url=http://{{ $name }}-router:{{ int .Values.ports.http }}
            - --metrics-url=http://{{ $name }}:{{ int .Values.ports.http }}/metrics
            {{- else }}
            - --base-url=http://{{ $name }}:{{ int .Values.ports.http }}
            {{- end }}
            - --ready-check-timeout-sec={{ int .Values.probes.startupSeconds }}
            {{- range .Values.loadTest.args }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "moeserve.secretVariable" (list . "apiKey" "OPENAI_API_KEY") | nindent 12 }}
            {{- include "moeserve.secretVariable" (list . "hfToken" "HF_TOKEN") | nindent 12 }}
            - {name: HF_HOME, value: /tmp/huggingface} # for the tokenizer
          resources:
            {{- toYaml .Values.loadTest.resources | nindent 12 }}
          securityContext:
            {{- include "moeserve.securityContext" . | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
{{- end }}
