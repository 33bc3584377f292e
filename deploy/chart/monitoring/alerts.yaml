# These rules watch every scrape job whose name holds "moeserve".
groups:
  - name: moeserve
    rules:
      - alert: MoeserveDown
        expr: up{job=~".*moeserve.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica does not answer scrapes.
          description: It listens even while it loads, so it is not running or not reachable. Its last log line names the cause.

      - alert: MoeserveNoReadyReplica
        # A replica that is down has no moeserve_ready, and counts as 0.
        expr: max by (namespace, job) (moeserve_ready{job=~".*moeserve.*"} or on (namespace, job, instance) 0 * up{job=~".*moeserve.*"}) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No replica takes requests.
          description: Every replica is loading, draining or down.

      - alert: MoeserveRestarting
        expr: resets(moeserve_step_seconds_count{job=~".*moeserve.*"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: A replica keeps restarting after it has begun to serve.
          description: Read the previous run's last log line. A stalled rank or too little host memory ends the server.

      - alert: MoeserveRequestsFailing
        expr: |
          sum by (namespace, job) (rate(vllm:request_success_total{job=~".*moeserve.*",finished_reason="error"}[5m]))
            / sum by (namespace, job) (rate(vllm:request_success_total{job=~".*moeserve.*"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of accepted requests end in an error.
          description: The log has a line with the id and the cause of each.

      - alert: MoeserveQueueFull
        expr: sum by (namespace, job) (rate(vllm:admission_rejections_total{job=~".*moeserve.*",reason=~"queued_.*"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests are refused with 429.
          description: Add replicas, or slow the callers down.

      - alert: MoeserveSlowFirstToken
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, job, le) (rate(vllm:time_to_first_token_seconds_bucket{job=~".*moeserve.*"}[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits over 10 s for its first token.
          description: If the time goes on queueing, add replicas. If on prefill, raise --max-num-batched-tokens.

      - alert: MoeserveSlowTokens
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, job, le) (rate(vllm:inter_token_latency_seconds_bucket{job=~".*moeserve.*"}[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One gap in twenty between tokens is over 500 ms.
          description: Lower --max-num-batched-tokens or --max-num-seqs.

      - alert: MoeservePreempting
        expr: sum by (namespace, job, instance) (rate(vllm:num_preemptions_total{job=~".*moeserve.*"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The cache is too small, so replies are being recomputed.
          description: Use --kv-cache-dtype fp8, lower --max-num-seqs, or add replicas.

      - alert: MoeserveExpertsUnbalanced
        expr: |
          rate(moeserve_expert_imbalance_sum{job=~".*moeserve.*"}[5m])
            / rate(moeserve_expert_imbalance_count{job=~".*moeserve.*"}[5m]) > 1.5
        for: 30m
        labels: {severity: info}
        annotations:
          summary: The busiest rank has over 1.5 times the mean expert load.
          description: Record the load and make a placement with `moeserve place-experts`.
