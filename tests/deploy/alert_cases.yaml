# A sample a minute for three hours, in promtool's notation: A+BxN is N + 1 samples from A in steps of B.
# The healthy hours stay just short of the alert, and `labels` are those that it must fire with.
MoeserveDown:
  labels: {job: moeserve, instance: a}
  series:
    up{job="moeserve",instance="a"}: 1+0x56 0+0x62 1+0x59
    up{job="other",instance="b"}: 0+0x179
MoeserveNoReadyReplica:
  labels: {job: moeserve}
  series:
    # One replica is always down. The other answers, but is not ready in the second hour.
    up{job="moeserve",instance="a"}: 0+0x179
    up{job="moeserve",instance="b"}: 1+0x179
    moeserve_ready{job="moeserve",instance="b"}: 1+0x59 0+0x59 1+0x59
MoeserveRestarting:
  labels: {job: moeserve, instance: a}
  series:
    moeserve_step_seconds_count{job="moeserve",instance="a"}: 0+9x49 0+9x49 0+9x4 0+9x4 0+9x69
MoeserveRequestsFailing:
  labels: {job: moeserve}
  series:
    vllm:request_success_total{job="moeserve",finished_reason="stop"}: 0+200x179
    vllm:request_success_total{job="moeserve",finished_reason="error"}: 0+1x59 60+4x59 300+1x59
MoeserveQueueFull:
  labels: {job: moeserve}
  series:
    vllm:admission_rejections_total{job="moeserve",reason="unavailable"}: 0+5x179
    vllm:admission_rejections_total{job="moeserve",reason="queued_reqs"}: 0+0x59 0+1x59 60+0x59
MoeserveSlowFirstToken:
  labels: {job: moeserve}
  series:
    vllm:time_to_first_token_seconds_bucket{job="moeserve",le="10"}: 0+96x59 5760+90x59 11160+96x59
    vllm:time_to_first_token_seconds_bucket{job="moeserve",le="20"}: 0+100x179
    vllm:time_to_first_token_seconds_bucket{job="moeserve",le="+Inf"}: 0+100x179
MoeserveSlowTokens:
  labels: {job: moeserve}
  series:
    vllm:inter_token_latency_seconds_bucket{job="moeserve",le="0.5"}: 0+96x59 5760+90x59 11160+96x59
    vllm:inter_token_latency_seconds_bucket{job="moeserve",le="0.75"}: 0+100x179
    vllm:inter_token_latency_seconds_bucket{job="moeserve",le="+Inf"}: 0+100x179
MoeservePreempting:
  labels: {job: moeserve, instance: a}
  series:
    vllm:num_preemptions_total{job="moeserve",instance="a"}: 0+5x59 300+10x59 900+5x59
MoeserveExpertsUnbalanced:
  labels: {job: moeserve, instance: a}
  series:
    moeserve_expert_imbalance_sum{job="moeserve",instance="a"}: 0+14x59 840+20x59 2040+14x59
    moeserve_expert_imbalance_count{job="moeserve",instance="a"}: 0+10x179
