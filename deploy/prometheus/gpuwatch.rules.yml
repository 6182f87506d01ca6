# Rules for a scrape job whose name has `gpuwatch` in it.
groups:
  - name: gpuwatch-recording
    rules:
      - record: node:gpuwatch_gpu_free:sum
        expr: sum by (node) (gpuwatch_gpu_free)
      - record: node:gpuwatch_gpu_utilization_ratio:avg
        expr: avg by (node) (gpuwatch_gpu_utilization_ratio)
      - record: node:gpuwatch_gpu_power_watts:sum
        expr: sum by (node) (gpuwatch_gpu_power_watts)
      - record: user:gpuwatch_process_gpu_memory_bytes:sum
        expr: sum by (user) (gpuwatch_process_gpu_memory_bytes)
      # GPU-seconds a second: a number of GPUs.
      - record: user:gpuwatch_usage_held_seconds:rate5m
        expr: sum by (user) (rate(gpuwatch_usage_held_seconds_total[5m]))
      - record: user_reason:gpuwatch_usage_wasted_seconds:rate5m
        expr: sum by (user, reason) (rate(gpuwatch_usage_wasted_seconds_total[5m]))
      # The rates behind `link_degraded`, for a site's own thresholds.
      - record: gpu:gpuwatch_gpu_pcie_replays:rate10m
        expr: max by (node, gpu, uuid) (rate(gpuwatch_gpu_pcie_replays_total[10m]))
      - record: gpu:gpuwatch_gpu_nvlink_crc_errors:rate10m
        expr: max by (node, gpu, uuid) (rate(gpuwatch_gpu_nvlink_crc_errors_total[10m]))
      - record: port:gpuwatch_port_errors:rate10m
        expr: max by (node, device, port) (rate(gpuwatch_port_errors_total[10m]))
      - record: node:gpuwatch_gpu_nvlinks_up:sum
        expr: sum by (node) (gpuwatch_gpu_nvlinks_up)
      - record: node:gpuwatch_port_up:sum
        expr: sum by (node) (gpuwatch_port_up)

  # gpuwatch's own findings, for sites that alert only through Prometheus. Leave this group out if gpuwatch sends to
  # Slack or Alertmanager itself: its messages also carry the evidence and the fix.
  - name: gpuwatch-findings
    rules:
      - alert: GpuwatchFinding
        # Every kind, so hardware_fault, link_degraded and fabric_fault too.
        # No `for`: gpuwatch has waited already.
        expr: count by (node, id, kind, severity, gpu, user, job_id) (gpuwatch_alert_start_time_seconds{severity!="info"})
        annotations:
          summary: "{{ $labels.kind }} on {{ $labels.node }}{{ with $labels.gpu }}, GPU {{ . }}{{ end }}"
          description: "The evidence and the fix are on the dashboard, at /alerts/{{ $labels.id }}."

  # The fault itself is a GpuwatchFinding. This says that nobody has acted on it, by a drain, a cordon or maintenance.
  - name: gpuwatch-draining
    rules:
      - alert: GpuwatchNodeNotDrained
        expr: |
          max by (node) (gpuwatch_node_health{health="drain"}) == 1
          unless on (node) gpuwatch_node_out_of_service == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} should be drained, and still takes jobs."

  # What gpuwatch may be unable to say itself.
  - name: gpuwatch-health
    rules:
      - alert: GpuwatchDown
        expr: up{job=~".*gpuwatch.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "gpuwatch at {{ $labels.instance }} does not answer."
      - alert: GpuwatchNotReady
        expr: gpuwatch_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "gpuwatch at {{ $labels.instance }} has no fresh data; its /readyz says why."
      - alert: GpuwatchCannotNotify
        expr: |
          gpuwatch_notifications_refused == 1
          or (increase(gpuwatch_notifications_failed_total[15m]) > 0
              and increase(gpuwatch_notifications_sent_total[15m]) == 0)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "gpuwatch at {{ $labels.instance }} cannot deliver to {{ $labels.destination }}."
      - alert: GpuwatchCannotWrite
        expr: gpuwatch_storage_ok == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "gpuwatch at {{ $labels.instance }} cannot write its {{ $labels.database }}; the disk may be full or hung."
      - alert: GpuwatchHubUnreachable
        expr: gpuwatch_hub_connected == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The agent at {{ $labels.instance }} cannot push to its hub."
