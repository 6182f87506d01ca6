rule_files: [../../deploy/prometheus/gpuwatch.rules.yml]
evaluation_interval: 1m

tests:
  - name: recording rules add up by node and user
    interval: 1m
    input_series:
      - {series: 'gpuwatch_gpu_free{node="a",gpu="0"}', values: 1x10}
      - {series: 'gpuwatch_gpu_free{node="a",gpu="1"}', values: 0x10}
      - {series: 'gpuwatch_gpu_utilization_ratio{node="a",gpu="0"}', values: 0x10}
      - {series: 'gpuwatch_gpu_utilization_ratio{node="a",gpu="1"}', values: 1x10}
      - {series: 'gpuwatch_gpu_power_watts{node="a",gpu="0"}', values: 70x10}
      - {series: 'gpuwatch_gpu_power_watts{node="a",gpu="1"}', values: 400x10}
      - {series: 'gpuwatch_process_gpu_memory_bytes{user="user1",pid="1"}', values: 100x10}
      - {series: 'gpuwatch_process_gpu_memory_bytes{user="user1",pid="2"}', values: 200x10}
      - {series: 'gpuwatch_usage_held_seconds_total{node="a",user="user1"}', values: 0+120x10}
      - {series: 'gpuwatch_usage_held_seconds_total{node="b",user="user1"}', values: 0+60x10}
      - {series: 'gpuwatch_usage_wasted_seconds_total{node="a",user="user1",reason="idle"}', values: 0+30x10}
    promql_expr_test:
      - expr: '{__name__=~"(node|user|user_reason):.*"}'
        eval_time: 10m
        exp_samples:
          - {labels: 'node:gpuwatch_gpu_free:sum{node="a"}', value: 1}
          - {labels: 'node:gpuwatch_gpu_utilization_ratio:avg{node="a"}', value: 0.5}
          - {labels: 'node:gpuwatch_gpu_power_watts:sum{node="a"}', value: 470}
          - {labels: 'user:gpuwatch_process_gpu_memory_bytes:sum{user="user1"}', value: 300}
          - {labels: 'user:gpuwatch_usage_held_seconds:rate5m{user="user1"}', value: 3}
          - {labels: 'user_reason:gpuwatch_usage_wasted_seconds:rate5m{user="user1",reason="idle"}', value: 0.5}

  - name: links are counted by node, and their errors become rates
    interval: 1m
    input_series:
      - {series: 'gpuwatch_gpu_pcie_replays_total{node="a",gpu="0",uuid="u"}', values: 0+60x20}
      - {series: 'gpuwatch_gpu_nvlink_crc_errors_total{node="a",gpu="0",uuid="u"}', values: 0+120x20}
      - {series: 'gpuwatch_port_errors_total{node="a",device="mlx5_0",port="1"}', values: 0+30x20}
      - {series: 'gpuwatch_gpu_nvlinks_up{node="a",gpu="0"}', values: 18x20}
      - {series: 'gpuwatch_gpu_nvlinks_up{node="a",gpu="1"}', values: 16x20}
      - {series: 'gpuwatch_port_up{node="a",device="mlx5_0",port="1"}', values: 1x20}
      - {series: 'gpuwatch_port_up{node="a",device="mlx5_1",port="1"}', values: 0x20}
    promql_expr_test:
      - expr: '{__name__=~"(node|gpu|port):.*"}'
        eval_time: 20m
        exp_samples:
          - {labels: 'gpu:gpuwatch_gpu_pcie_replays:rate10m{node="a",gpu="0",uuid="u"}', value: 1}
          - {labels: 'gpu:gpuwatch_gpu_nvlink_crc_errors:rate10m{node="a",gpu="0",uuid="u"}', value: 2}
          - {labels: 'port:gpuwatch_port_errors:rate10m{node="a",device="mlx5_0",port="1"}', value: 0.5}
          - {labels: 'node:gpuwatch_gpu_nvlinks_up:sum{node="a"}', value: 34}
          - {labels: 'node:gpuwatch_port_up:sum{node="a"}', value: 1}

  - name: a finding alerts while it lasts, and info never
    interval: 1m
    input_series:
      - series: 'gpuwatch_alert_start_time_seconds{node="a",id="1f",kind="stray_context",severity="critical",gpu="0",user="user1",job_id="7"}'
        values: 5 5 stale
      - series: 'gpuwatch_alert_start_time_seconds{node="a",id="2e",kind="unassigned_gpu",severity="info",gpu="1"}'
        values: 5x5
    alert_rule_test:
      - alertname: GpuwatchFinding
        eval_time: 1m
        exp_alerts:
          - exp_labels: {node: a, id: 1f, kind: stray_context, severity: critical, gpu: "0", user: user1, job_id: "7"}
            exp_annotations:
              summary: stray_context on a, GPU 0
              description: The evidence and the fix are on the dashboard, at /alerts/1f.
      - {alertname: GpuwatchFinding, eval_time: 3m}

  - name: lasting trouble alerts, and a blip does not
    interval: 1m
    input_series:
      - {series: 'up{job="gpuwatch",instance="bad"}', values: 0x30}
      - {series: 'up{job="gpuwatch",instance="blip"}', values: 1x19 0 1x10}
      - {series: 'up{job="other",instance="other"}', values: 0x30}
      - {series: 'gpuwatch_ready{instance="bad"}', values: 0x30}
      - {series: 'gpuwatch_ready{instance="blip"}', values: 1x19 0 1x10}
      - {series: 'gpuwatch_storage_ok{instance="bad",database="history"}', values: 0x30}
      - {series: 'gpuwatch_hub_connected{instance="bad"}', values: 0x30}
      - {series: 'gpuwatch_hub_connected{instance="blip"}', values: 1x15 0x5 1x10}
      - {series: 'gpuwatch_notifications_refused{instance="bad",destination="slack"}', values: 1x30}
      - {series: 'gpuwatch_notifications_failed_total{instance="bad",destination="webhook"}', values: 0+1x30}
      - {series: 'gpuwatch_notifications_sent_total{instance="bad",destination="webhook"}', values: 4x30}
      - {series: 'gpuwatch_notifications_failed_total{instance="blip",destination="slack"}', values: 0+1x30}
      - {series: 'gpuwatch_notifications_sent_total{instance="blip",destination="slack"}', values: 0+1x30}
    promql_expr_test:
      - expr: count by (alertname, instance, destination) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="GpuwatchDown",instance="bad"}', value: 1}
          - {labels: '{alertname="GpuwatchNotReady",instance="bad"}', value: 1}
          - {labels: '{alertname="GpuwatchCannotWrite",instance="bad"}', value: 1}
          - {labels: '{alertname="GpuwatchHubUnreachable",instance="bad"}', value: 1}
          - {labels: '{alertname="GpuwatchCannotNotify",instance="bad",destination="slack"}', value: 1}
          - {labels: '{alertname="GpuwatchCannotNotify",instance="bad",destination="webhook"}', value: 1}

  - name: an unfit node alerts only if it stays in service
    interval: 1m
    input_series:
      - {series: 'gpuwatch_node_health{node="ignored",health="drain"}', values: 1x30}
      - {series: 'gpuwatch_node_out_of_service{node="ignored",cause="scheduler"}', values: 0x30}
      - {series: 'gpuwatch_node_health{node="drained",health="drain"}', values: 1x30}
      - {series: 'gpuwatch_node_out_of_service{node="drained",cause="scheduler"}', values: 0 0 1x28}
      - {series: 'gpuwatch_node_out_of_service{node="drained",cause="maintenance"}', values: 0x30}
      - {series: 'gpuwatch_node_health{node="worn",health="drain"}', values: 0x30}
      - {series: 'gpuwatch_node_health{node="worn",health="degraded"}', values: 1x30}
    alert_rule_test:
      - {alertname: GpuwatchNodeNotDrained, eval_time: 10m}
      - alertname: GpuwatchNodeNotDrained
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: ignored, severity: warning}
            exp_annotations: {summary: "ignored should be drained, and still takes jobs."}
