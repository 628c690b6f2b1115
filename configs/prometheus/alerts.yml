groups:
  - name: spillgate
    rules:
      - alert: SpillgateDown
        expr: up{job="spillgate"} == 0
        for: 10m # it also answers 503 while the model loads
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."

      - alert: SpillgateMissing
        expr: absent(up{job="spillgate"})
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: 'No server is scraped as job="spillgate". None exists, or its job has another name.'

      - alert: SpillgateStalled
        expr: vllm:num_requests_running + vllm:num_requests_waiting > 0 and rate(spillgate:step_tokens_total[2m]) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has work and takes no steps."

      - alert: SpillgateFailingRequests
        expr: |
          sum by (instance) (rate(vllm:request_success_total{finished_reason="error"}[5m]))
            / sum by (instance) (rate(vllm:request_success_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of its requests."

      - alert: SpillgateRefusingRequests
        expr: |
          sum by (instance) (rate(http_requests_total{job="spillgate", handler=~"/v1/.*", status!="2xx"}[5m]))
            / sum by (instance) (rate(http_requests_total{job="spillgate", handler=~"/v1/.*"}[5m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses {{ $value | humanizePercentage }} of its requests. The log says why."

      - alert: SpillgateQueueFull
        expr: rate(vllm:admission_rejections_total{reason="queue_full"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is refusing requests. Add a replica."

      - alert: SpillgateSlowFirstToken
        expr: histogram_quantile(0.95, sum by (instance, le) (rate(vllm:time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} takes {{ $value | humanizeDuration }} to a first token at p95."

      - alert: SpillgatePreempting
        expr: rate(vllm:num_preemptions_total[5m]) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The KV pool of {{ $labels.instance }} is too small for its batch."

      - alert: SpillgateTierOff
        expr: spillgate:kv_tier_up == 0
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.tier }} tier of {{ $labels.instance }} is off, or does not answer. The log says why."

      - alert: SpillgateFailedTransfers
        expr: increase(vllm:nixl_num_failed_transfers_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} could not pull pages from a prefill server. The log says why."

      - alert: SpillgateExpiringHolds
        expr: rate(vllm:nixl_num_kv_expired_reqs_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} prefills prompts that no decode server fetches. Check their peers and secret."

      - alert: SpillgateDamagedPages
        expr: increase(spillgate:kv_tier_checksum_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} found damaged KV pages on {{ $labels.tier }}, and computed them again."
