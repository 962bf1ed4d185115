# Alerts for Stoker's routers. They need no particular job name.
# `promtool test rules alerts_test.yml` checks them after a change.
groups:
  - name: stoker-serving
    rules:
      - alert: StokerRouterDown
        expr: up == 0 and on (job, instance) last_over_time(stoker_queue_requests[1h])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The router {{ $labels.instance }} does not answer scrapes"

      - alert: StokerNoReadyWorker
        expr: stoker_queue_requests unless on (job, instance) stoker_worker_ready == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The router {{ $labels.instance }} has no ready worker"

      - alert: StokerWorkerNotReady
        expr: max by (job, worker) (stoker_worker_ready) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The worker {{ $labels.worker }} is not ready; GET /workers says why"

      - alert: StokerWorkerKeepsFailing
        expr: max by (job, worker) (increase(stoker_worker_ejections_total[30m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The worker {{ $labels.worker }} is ejected again and again for failing requests"

      - alert: StokerRequestsFail
        expr: |
          sum by (job) (rate(stoker_requests_total{code=~"5.."}[5m]))
            / sum by (job) (rate(stoker_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail, even after retries"

      - alert: StokerOverloaded
        expr: |
          sum by (job) (rate(stoker_queue_refused_total[5m]))
            / sum by (job) (rate(stoker_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are refused for load; add workers"

      # 2.56 s is the edge of a bucket. Set it to suit your objective.
      - alert: StokerSlowFirstToken
        expr: histogram_quantile(0.9, sum by (job, le) (rate(stoker_time_to_first_token_seconds_bucket[5m]))) > 2.56
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in ten waits over {{ $value | humanizeDuration }} for its first token"

  # An adapter counts as its base model. The class is "none" for requests that have none.
  - name: stoker-models
    rules:
      # A model that --wake-timeout has let go to zero is not down.
      - alert: StokerModelDown
        expr: |
          max by (job, model) (stoker_model_ready_workers) == 0
            unless max by (job, model) (stoker_workers_wanted) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The model {{ $labels.model }} has no ready worker; `stoker ctl status` says why"

      - alert: StokerModelRequestsFail
        expr: |
          sum by (job, model) (rate(stoker_model_requests_total{model!="", code=~"5.."}[5m]))
            / sum by (job, model) (rate(stoker_model_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail, even after retries"

      # A key's limit refuses a request before its model is read, so it does not count here.
      - alert: StokerModelOverloaded
        expr: |
          sum by (job, model, class) (rate(stoker_model_requests_total{model!="", code="429"}[5m]))
            / sum by (job, model, class) (rate(stoker_model_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} in class {{ $labels.class }} are refused for load"

      # Each is held to its own slo-ttft, and a class that waits to none.
      - alert: StokerModelSlowFirstToken
        expr: |
          histogram_quantile(0.9, sum by (job, model, class, le) (rate(stoker_model_time_to_first_token_seconds_bucket[5m])))
            > (max by (job, model, class) (stoker_model_ttft_objective_seconds) > 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in ten for {{ $labels.model }} in class {{ $labels.class }} waits over {{ $value | humanizeDuration }} for its first token"

  - name: stoker-cache
    rules:
      - alert: StokerCacheFault
        expr: max by (job, kind) (stoker_findings{kind!~"overloaded|model_down|requests_refused|worker_.*"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The diagnosis finds {{ $labels.kind }}; `stoker ctl status` gives the cure"

      - alert: StokerHitRateFell
        expr: |
          sum by (job, model) (rate(stoker_miss_tokens_total{cause="hit"}[15m]))
            / sum by (job, model) (rate(stoker_miss_tokens_total[15m]))
          < 0.5 * sum by (job, model) (rate(stoker_miss_tokens_total{cause="hit"}[6h] offset 15m))
            / sum by (job, model) (rate(stoker_miss_tokens_total[6h] offset 15m))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The hit rate of {{ $labels.model }} has more than halved, to {{ $value | humanizePercentage }}"

      - alert: StokerCacheTooSmall
        expr: |
          sum by (job, model) (rate(stoker_miss_tokens_total{cause="evicted"}[30m]))
            / sum by (job, model) (rate(stoker_miss_tokens_total[30m])) > 0.2
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the prompt tokens of {{ $labels.model }} had been evicted; a store would keep them"

      - alert: StokerIndexFull
        expr: sum by (job, model) (rate(stoker_index_changes_total{index="events", kind="dropped"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The index of {{ $labels.model }} drops blocks at a cap; see --max-index-blocks"

  - name: stoker-inputs
    rules:
      - alert: StokerBusDisconnected
        expr: stoker_bus_connected == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lost the bus, so its index is going stale"

      - alert: StokerDiscoveryFails
        expr: stoker_discovery_failing_sources > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot read a workers file or DNS name, and uses its last good list"

      - alert: StokerAccessFileStale
        expr: stoker_access_file_stale == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reload the file of {{ $labels.flag }}, and uses its last good content"
