{{- /* Mistakes that the schema cannot see, and that would otherwise show as a pod that never starts. */ -}}
{{- $parallel := .Values.parallel -}}
{{- $ranks := mul $parallel.data $parallel.tensor -}}
{{- $split := .Values.split -}}
{{- $severalNodes := gt (int $parallel.nodes) 1 -}}

{{- if mod $ranks $parallel.nodes -}}
{{- fail (printf "parallel: %d ranks cannot be spread evenly over %d nodes." $ranks (int $parallel.nodes)) -}}
{{- end -}}
{{- if and .Values.multiNode.rdma.resources (not $severalNodes) (not $split.enabled) -}}
{{- fail "multiNode.rdma is only for parallel.nodes above 1, or for split." -}}
{{- end -}}
{{- if and $split.enabled $severalNodes -}}
{{- fail "split needs each worker on one node: set parallel.nodes to 1." -}}
{{- end -}}
{{- if and $split.enabled (not $split.peers) -}}
{{- fail "split.peers must name the cluster's pod network, or every transfer would be refused." -}}
{{- end -}}
{{- if eq (int .Values.ports.http) (int .Values.ports.grpc) -}}
{{- fail "ports.http and ports.grpc must differ." -}}
{{- end -}}
{{- range $kind, $amounts := pick (.Values.resources | default dict) "requests" "limits" -}}
{{- if hasKey $amounts $.Values.gpu.resource -}}
{{- fail (printf "Remove %s from resources.%s: the count follows from `parallel`." $.Values.gpu.resource $kind) -}}
{{- end -}}
{{- end -}}

{{- $replicas := .Values.keda.enabled | ternary .Values.keda.maxReplicas .Values.replicas | int -}}
{{- $surges := not (has (toString .Values.rollout.maxSurge) (list "0" "0%")) -}}
{{- range $name, $cache := .Values.caches -}}
{{- if and (or $severalNodes $split.enabled $surges (gt $replicas 1)) (not $cache.volume) (ne $cache.accessMode "ReadWriteMany") -}}
{{- fail (printf "Several pods would share caches.%s: set its accessMode to ReadWriteMany, or give it a volume." $name) -}}
{{- end -}}
{{- end -}}

{{- range $name, $secret := .Values.secrets -}}
{{- if and $secret.existingSecret $secret.value -}}
{{- fail (printf "Give secrets.%s an existingSecret or a value, not both." $name) -}}
{{- end -}}
{{- end -}}

{{- /* The probes, the Service and the GPU count would not follow these flags. */ -}}
{{- $owners := dict
  "model|model-path" "model"
  "device" "gpu.enabled"
  "host|port|grpc-port" "ports"
  "api-key" "secrets.apiKey"
  "startup-timeout" "probes.startupSeconds"
  "shutdown-timeout" "drain.timeoutSeconds"
  "(data|tensor)-parallel-size|[dt]p(-size)?|nnodes|node-rank|master-addr" "parallel"
  "master-port" "multiNode.port"
-}}
{{- if $split.enabled -}}
{{- $_ := set $owners "kv-transfer-(config|host|peers)" "split" -}}
{{- end -}}
{{- range $word := concat .Values.args $split.prefill.args -}}
{{- $flag := $word | splitList "=" | first | replace "_" "-" -}}
{{- range $pattern, $owner := $owners -}}
{{- if regexMatch (printf "^--?(%s)$" $pattern) $flag -}}
{{- fail (printf "Remove %s from args: the chart sets it. See the value `%s`." $flag $owner) -}}
{{- end -}}
{{- end -}}
{{- if hasPrefix "--ssl-" $flag -}}
{{- fail (printf "Remove %s from args: the probes and the scrape use plain HTTP, so end TLS at a gateway." $flag) -}}
{{- end -}}
{{- end -}}
