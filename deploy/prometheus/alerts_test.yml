# Each test has a healthy job or instance beside the faulty one, so a rule that fires too readily fails too.
rule_files: [alerts.yml]

tests:
  - name: routers and workers
    interval: 1m
    input_series:
      - {series: 'up{job="s", instance="dead"}', values: 1x5 0x30}
      - {series: 'stoker_queue_requests{job="s", instance="dead"}', values: 0x5 stale}
      - {series: 'stoker_worker_ready{job="s", instance="dead", worker="good"}', values: 1x5 stale}
      - {series: 'up{job="other", instance="not-stoker"}', values: 0x35}
      - {series: 'up{job="s", instance="fine"}', values: 1x35}
      - {series: 'stoker_queue_requests{job="s", instance="fine"}', values: 0x35}
      - {series: 'stoker_worker_ready{job="s", instance="fine", worker="good"}', values: 1x35}
      - {series: 'stoker_worker_ready{job="s", instance="fine", worker="bad"}', values: 0x35}
      - {series: 'stoker_queue_requests{job="s", instance="empty"}', values: 0x35}
      - {series: 'stoker_worker_ejections_total{job="s", instance="fine", worker="good"}', values: 0x10 1x25}
      - {series: 'stoker_worker_ejections_total{job="s", instance="fine", worker="bad"}', values: 0+1x35}
    alert_rule_test:
      - {eval_time: 7m, alertname: StokerRouterDown}
      - eval_time: 30m
        alertname: StokerRouterDown
        exp_alerts:
          - exp_labels: {severity: critical, job: s, instance: dead}
            exp_annotations: {summary: The router dead does not answer scrapes}
      - eval_time: 30m
        alertname: StokerNoReadyWorker
        exp_alerts:
          - exp_labels: {severity: critical, job: s, instance: empty}
            exp_annotations: {summary: The router empty has no ready worker}
      - {eval_time: 9m, alertname: StokerWorkerNotReady}
      - eval_time: 30m
        alertname: StokerWorkerNotReady
        exp_alerts:
          - exp_labels: {severity: warning, job: s, worker: bad}
            exp_annotations: {summary: The worker bad is not ready; GET /workers says why}
      - eval_time: 30m
        alertname: StokerWorkerKeepsFailing
        exp_alerts:
          - exp_labels: {severity: warning, job: s, worker: bad}
            exp_annotations: {summary: The worker bad is ejected again and again for failing requests}

  - name: requests
    interval: 1m
    input_series:
      - {series: 'stoker_requests_total{job="bad", code="200"}', values: 0+70x20}
      - {series: 'stoker_requests_total{job="bad", code="502"}', values: 0+10x20}
      - {series: 'stoker_requests_total{job="bad", code="429"}', values: 0+20x20}
      - {series: 'stoker_queue_refused_total{job="bad"}', values: 0+20x20}
      - {series: 'stoker_time_to_first_token_seconds_bucket{job="bad", le="2.56"}', values: 0+80x20}
      - {series: 'stoker_time_to_first_token_seconds_bucket{job="bad", le="5.12"}', values: 0+100x20}
      - {series: 'stoker_time_to_first_token_seconds_bucket{job="bad", le="+Inf"}', values: 0+100x20}
      # Clients' errors and keys' rate limits are no fault of the fleet.
      - {series: 'stoker_requests_total{job="fine", code="200"}', values: 0+500x20}
      - {series: 'stoker_requests_total{job="fine", code="502"}', values: 0+1x20}
      - {series: 'stoker_requests_total{job="fine", code="499"}', values: 0+200x20}
      - {series: 'stoker_requests_total{job="fine", code="429"}', values: 0+200x20}
      - {series: 'stoker_queue_refused_total{job="fine"}', values: 0+1x20}
      - {series: 'stoker_time_to_first_token_seconds_bucket{job="fine", le="2.56"}', values: 0+95x20}
      - {series: 'stoker_time_to_first_token_seconds_bucket{job="fine", le="5.12"}', values: 0+100x20}
      - {series: 'stoker_time_to_first_token_seconds_bucket{job="fine", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: StokerRequestsFail
        exp_alerts:
          - exp_labels: {severity: critical, job: bad}
            exp_annotations: {summary: "10% of requests fail, even after retries"}
      - eval_time: 20m
        alertname: StokerOverloaded
        exp_alerts:
          - exp_labels: {severity: warning, job: bad}
            exp_annotations: {summary: 20% of requests are refused for load; add workers}
      - eval_time: 20m
        alertname: StokerSlowFirstToken
        exp_alerts:
          - exp_labels: {severity: warning, job: bad}
            exp_annotations: {summary: One request in ten waits over 3.84s for its first token}

  - name: cache
    interval: 1m
    input_series:
      # After three hours, most of one model's hits turn into evictions.
      - {series: 'stoker_miss_tokens_total{job="s", model="bad", cause="hit"}', values: 0+80x180 14420+20x70}
      - {series: 'stoker_miss_tokens_total{job="s", model="bad", cause="evicted"}', values: 0x180 60+60x70}
      - {series: 'stoker_miss_tokens_total{job="s", model="bad", cause="first_seen"}', values: 0+20x250}
      # The other has always had a low hit rate.
      - {series: 'stoker_miss_tokens_total{job="s", model="fine", cause="hit"}', values: 0+10x250}
      - {series: 'stoker_miss_tokens_total{job="s", model="fine", cause="evicted"}', values: 0+10x250}
      - {series: 'stoker_miss_tokens_total{job="s", model="fine", cause="first_seen"}', values: 0+80x250}
      - {series: 'stoker_findings{job="s", kind="events_off"}', values: 1x250}
      - {series: 'stoker_findings{job="s", kind="silent_rank"}', values: 0x250}
      - {series: 'stoker_findings{job="s", kind="overloaded"}', values: 1x250}
      - {series: 'stoker_findings{job="s", kind="worker_down"}', values: 1x250}
      - {series: 'stoker_index_changes_total{job="s", model="bad", index="events", kind="dropped"}', values: 0+5x250}
      - {series: 'stoker_index_changes_total{job="s", model="fine", index="events", kind="dropped"}', values: 7x250}
      - {series: 'stoker_index_changes_total{job="s", model="fine", index="predicted", kind="dropped"}', values: 0+5x250}
    alert_rule_test:
      - {eval_time: 180m, alertname: StokerHitRateFell}
      - eval_time: 215m
        alertname: StokerHitRateFell
        exp_alerts:
          - exp_labels: {severity: warning, job: s, model: bad}
            exp_annotations: {summary: "The hit rate of bad has more than halved, to 20%"}
      - eval_time: 240m
        alertname: StokerCacheTooSmall
        exp_alerts:
          - exp_labels: {severity: info, job: s, model: bad}
            exp_annotations: {summary: 60% of the prompt tokens of bad had been evicted; a store would keep them}
      - eval_time: 30m
        alertname: StokerCacheFault
        exp_alerts:
          - exp_labels: {severity: warning, job: s, kind: events_off}
            exp_annotations: {summary: "The diagnosis finds events_off; `stoker ctl status` gives the cure"}
      - eval_time: 30m
        alertname: StokerIndexFull
        exp_alerts:
          - exp_labels: {severity: warning, job: s, model: bad}
            exp_annotations: {summary: The index of bad drops blocks at a cap; see --max-index-blocks}

  - name: inputs
    interval: 1m
    input_series:
      - {series: 'stoker_bus_connected{instance="bad"}', values: 0x15}
      - {series: 'stoker_bus_connected{instance="fine"}', values: 1x14 0}
      - {series: 'stoker_discovery_failing_sources{instance="bad"}', values: 2x15}
      - {series: 'stoker_discovery_failing_sources{instance="fine"}', values: 0x15}
      - {series: 'stoker_access_file_stale{instance="bad", flag="--tls-cert"}', values: 1x15}
      - {series: 'stoker_access_file_stale{instance="fine", flag="--tls-cert"}', values: 0x15}
    alert_rule_test:
      - eval_time: 15m
        alertname: StokerBusDisconnected
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: "bad has lost the bus, so its index is going stale"}
      - eval_time: 15m
        alertname: StokerDiscoveryFails
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: "bad cannot read a workers file or DNS name, and uses its last good list"}
      - eval_time: 15m
        alertname: StokerAccessFileStale
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, flag: --tls-cert}
            exp_annotations: {summary: "bad cannot reload the file of --tls-cert, and uses its last good content"}

  - name: models and classes
    interval: 1m
    input_series:
      - {series: 'stoker_model_ready_workers{job="s", instance="a", model="dead"}', values: 2x5 0x30}
      - {series: 'stoker_workers_wanted{job="s", instance="a", model="dead"}', values: 2x35}
      - {series: 'stoker_model_ready_workers{job="s", instance="a", model="asleep"}', values: 0x35}
      - {series: 'stoker_workers_wanted{job="s", instance="a", model="asleep"}', values: 0x35}
      - {series: 'stoker_model_ready_workers{job="s", instance="a", model="big"}', values: 0x35}
      - {series: 'stoker_model_ready_workers{job="s", instance="b", model="big"}', values: 8x35}
      - {series: 'stoker_model_requests_total{job="s", model="big", class="none", code="200"}', values: 0+10000x35}
      - {series: 'stoker_model_requests_total{job="s", model="big", class="none", code="502"}', values: 0+1x35}
      - {series: 'stoker_model_requests_total{job="s", model="big", class="none", code="429"}', values: 0+1x35}
      - {series: 'stoker_model_requests_total{job="s", model="big", class="low", code="200"}', values: 0+3x35}
      - {series: 'stoker_model_requests_total{job="s", model="big", class="low", code="429"}', values: 0+1x35}
      - {series: 'stoker_model_requests_total{job="s", model="small", class="none", code="200"}', values: 0+5x35}
      - {series: 'stoker_model_requests_total{job="s", model="small", class="none", code="503"}', values: 0+5x35}
      - {series: 'stoker_model_requests_total{job="s", class="none", code="429"}', values: 0+5x35}
      - {series: 'stoker_model_requests_total{job="s", class="none", code="503"}', values: 0+5x35}
      - {series: 'stoker_model_time_to_first_token_seconds_bucket{job="s", model="big", class="none", le="1"}', values: 0+10x35}
      - {series: 'stoker_model_time_to_first_token_seconds_bucket{job="s", model="big", class="none", le="11"}', values: 0+10x35}
      - {series: 'stoker_model_time_to_first_token_seconds_bucket{job="s", model="big", class="none", le="+Inf"}', values: 0+10x35}
      - {series: 'stoker_model_ttft_objective_seconds{job="s", model="big", class="none"}', values: 2x35}
      - {series: 'stoker_model_time_to_first_token_seconds_bucket{job="s", model="big", class="batch", le="1"}', values: 0x35}
      - {series: 'stoker_model_time_to_first_token_seconds_bucket{job="s", model="big", class="batch", le="11"}', values: 0+10x35}
      - {series: 'stoker_model_time_to_first_token_seconds_bucket{job="s", model="big", class="batch", le="+Inf"}', values: 0+10x35}
      - {series: 'stoker_model_ttft_objective_seconds{job="s", model="big", class="batch"}', values: 0x35}
      - {series: 'stoker_model_time_to_first_token_seconds_bucket{job="s", model="coder", class="none", le="1"}', values: 0x35}
      - {series: 'stoker_model_time_to_first_token_seconds_bucket{job="s", model="coder", class="none", le="11"}', values: 0+10x35}
      - {series: 'stoker_model_time_to_first_token_seconds_bucket{job="s", model="coder", class="none", le="+Inf"}', values: 0+10x35}
      - {series: 'stoker_model_ttft_objective_seconds{job="s", model="coder", class="none"}', values: 20x35}
      - {series: 'stoker_model_time_to_first_token_seconds_bucket{job="s", model="small", class="none", le="1"}', values: 0x35}
      - {series: 'stoker_model_time_to_first_token_seconds_bucket{job="s", model="small", class="none", le="11"}', values: 0+10x35}
      - {series: 'stoker_model_time_to_first_token_seconds_bucket{job="s", model="small", class="none", le="+Inf"}', values: 0+10x35}
      - {series: 'stoker_model_ttft_objective_seconds{job="s", model="small", class="none"}', values: 2x35}
    alert_rule_test:
      - {eval_time: 7m, alertname: StokerModelDown}
      - eval_time: 30m
        alertname: StokerModelDown
        exp_alerts:
          - exp_labels: {severity: critical, job: s, model: dead}
            exp_annotations: {summary: "The model dead has no ready worker; `stoker ctl status` says why"}
      - eval_time: 30m
        alertname: StokerModelRequestsFail
        exp_alerts:
          - exp_labels: {severity: critical, job: s, model: small}
            exp_annotations: {summary: "50% of the requests for small fail, even after retries"}
      - eval_time: 30m
        alertname: StokerModelOverloaded
        exp_alerts:
          - exp_labels: {severity: warning, job: s, model: big, class: low}
            exp_annotations: {summary: "25% of the requests for big in class low are refused for load"}
      - eval_time: 30m
        alertname: StokerModelSlowFirstToken
        exp_alerts:
          - exp_labels: {severity: warning, job: s, model: small, class: none}
            exp_annotations: {summary: "One request in ten for small in class none waits over 10s for its first token"}
