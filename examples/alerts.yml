# Prometheus rules for `sacctl status --prometheus`, collected as docs/status.md shows.
groups:
  - name: sacctl
    rules:
      - alert: SacQueueHasNoActiveConsumer
        expr: sacctl_queue_state{state="active", queue!~".*[.]parked"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No active consumer is confirmed on {{ $labels.queue }}"
      - alert: SacQueueCritical
        expr: sacctl_finding{severity="critical"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.queue }}: {{ $labels.code }}. Run sacctl status for the fix."
      - alert: SacQueueWarning
        expr: sacctl_finding{severity="warning"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }}: {{ $labels.code }}. Run sacctl status for the fix."
      - alert: SacActiveConsumerFlaps
        expr: count by (vhost, queue) (count_over_time(sacctl_active_consumer[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} has had {{ $value }} active consumers in 15 minutes"
      - alert: SacMetricsMissing
        expr: absent(sacctl_queue_state)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "sacctl status has reported no queue for 5 minutes"
      - alert: SacMetricsStale
        expr: time() - sacctl_status_timestamp_seconds > 300
        labels: {severity: warning}
        annotations:
          summary: "sacctl status has not run for 5 minutes, so its metrics are old"
