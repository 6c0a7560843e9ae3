# Prometheus rules for `sacctl exporter`, or for `sacctl status --prometheus` in a text file.
# `sacctl docs set-up-alerts` explains them, and `promtool test rules alerts.test.yml` tests them.
groups:
  - name: sacctl
    rules:
      # While the broker cannot be seen, the queues' series are absent, so each `for` starts again
      # once it is back. That gives consumers two minutes to reconnect after a restart.
      - alert: SacQueueHasNoActiveConsumer
        expr: |
          sacctl_queue_state{state="active", queue!~".*[.]parked"} == 0
          unless on (vhost, queue) sacctl_finding{code=~"held-queue|dead-letter-queue"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.queue }}: no active consumer is confirmed. Run sacctl status for the fix."
      # Without the code, the two minutes go on when one finding gives way to another, as when a
      # stuck consumer loses its connection. The second part bridges the seconds in between.
      - alert: SacQueueCritical
        expr: |
          max without (code) (sacctl_finding{severity="critical", code!="flapping"}) == 1
          or max without (code) (
            max_over_time(sacctl_finding{severity="critical", code!="flapping"}[90s])
          ) and ignoring (severity, state) sacctl_queue_state{state="unconfirmed"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.queue }}:
            {{- range query (printf "sacctl_finding{severity='critical', vhost=%q, queue=%q}"
            $labels.vhost $labels.queue) }} {{ .Labels.code }}.
            {{- else }} its consumers are changing.{{ end }}
            Run sacctl status for the fix.
      # A crash loop can use up the default limit in half a minute, so this one does not wait.
      - alert: SacMessageMayBeDropped
        expr: |
          max_over_time(sacctl_finding{code="crash-loop"}[5m])
          and on (vhost, queue) sacctl_delivery_limit
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.queue }}: a message crashes the consumers, and the delivery limit will drop
            it, or has. Run sacctl fix, and see the consumers' logs.
      - alert: SacQueueWarning
        expr: sacctl_finding{severity="warning", code!~"flapping|held"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }}: {{ $labels.code }}. Run sacctl status for the fix."
      # The finding is also there while it is only likely that messages are held. For keys
      # that are only slow it is a note.
      - alert: SacKeysHeld
        expr: sacctl_finding{code="held", severity="warning"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Keys of {{ $labels.queue }} are held. Run sacctl status to see why they fail."
      # At 60,000 messages or 256 MiB, a held key fills the window and stops all the others.
      - alert: SacHeldNearLimit
        expr: |
          max by (vhost, queue) (sacctl_held_messages > 45000 or sacctl_held_bytes > 192 * 2^20)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.queue }} can hold few more messages. Deploy the fix."
      # A deploy makes up to one failover for each process, so raise the 5 if you run more.
      # The finding covers consumers that die too soon to be counted. A text file has no counter,
      # so there the last part counts names.
      - alert: SacActiveConsumerFlaps
        expr: |
          max by (vhost, queue, consumer_group) (
            round(increase(sacctl_failovers_total[15m])) > 5
            or max_over_time(sacctl_finding{code="flapping"}[5m])
            or (
              count without (consumer, host, connection_name) (
                count_over_time(sacctl_active_consumer[15m])
              ) > 3
              unless on (job, instance) count_over_time(sacctl_up[15m])
            )
          )
        labels: {severity: warning}
        annotations:
          summary: "The active consumer of {{ $labels.queue }} keeps changing"
      - alert: SacQueueProgressUnknown
        expr: sacctl_progress_unknown == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No message is seen to leave {{ $labels.queue }}, whose acks are not counted"
      - alert: SacQueueMissing
        expr: sacctl_queue_missing == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "There is no queue {{ $labels.queue }}"
      - alert: SacBrokerNotSeen
        expr: sacctl_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "sacctl exporter cannot see the broker. Its log says why."
      - alert: SacSourceDown
        expr: sacctl_source_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "sacctl exporter sees less without {{ $labels.source }}. Its log says why."
      # The last two are critical, as no rule about a queue can be trusted while one of them fires.
      - alert: SacMetricsMissing
        expr: absent(sacctl_queue_state) unless on () sacctl_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "sacctl has reported no queue for 5 minutes. See whether its exporter runs."
      - alert: SacMetricsStale
        expr: time() - sacctl_status_timestamp_seconds > 300 unless on (job, instance) sacctl_up
        labels: {severity: critical}
        annotations:
          summary: "sacctl status has not run for 5 minutes, so its metrics are old"
