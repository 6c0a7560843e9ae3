# promtool test rules alerts.test.yml
# Each series has one value a minute. Each case lists every alert that fires at a given time.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: six failovers among consumers of one name flap, and the five of a deploy do not
    interval: 1m
    input_series:
      - {series: 'sacctl_up', values: 1x30}
      - {series: 'sacctl_queue_state{queue="a", state="active"}', values: 1x30}
      - {series: 'sacctl_active_consumer{queue="a", consumer="None1"}', values: 1x30}
      - {series: 'sacctl_failovers_total{queue="a"}', values: 0x10 1+1x5 6x13}
      - {series: 'sacctl_failovers_total{queue="b"}', values: 0x10 1+1x4 5x14}
      - {series: 'sacctl_active_consumer{queue="b", consumer="1"}', values: 1x10}
      - {series: 'sacctl_active_consumer{queue="b", consumer="2"}', values: _x11 1}
      - {series: 'sacctl_active_consumer{queue="b", consumer="3"}', values: _x12 1}
      - {series: 'sacctl_active_consumer{queue="b", consumer="4"}', values: _x13 1x17}
    promql_expr_test:
      - expr: &firing count by (alertname, queue) (ALERTS{alertstate="firing"})
        eval_time: 17m
        exp_samples:
          - {labels: '{alertname="SacActiveConsumerFlaps", queue="a"}', value: 1}
      - {expr: *firing, eval_time: 30m}

  - name: a restart of the exporter does not flap
    interval: 1m
    input_series:
      - {series: 'sacctl_up', values: 1x5 stale 1x5}
      - {series: 'sacctl_failovers_total{queue="a"}', values: 40x5 stale 0x5}
      - {series: 'sacctl_queue_state{queue="a", state="active"}', values: 1x5 stale 1x5}
    promql_expr_test:
      - {expr: &ever 'count by (alertname) (count_over_time(ALERTS{alertstate="firing"}[1h]))', eval_time: 12m}

  - name: a short restart of the broker fires nothing
    interval: 1m
    input_series:
      - {series: 'sacctl_up', values: 1 1 1 0 0 1x10}
      - {series: 'sacctl_failovers_total{queue="a"}', values: 3x15}
      - {series: 'sacctl_queue_state{queue="a", state="active"}', values: 1 1 0 stale _ 0 0 1x8}
      - series: 'sacctl_finding{queue="a", code="no-consumer", severity="critical"}'
        values: _ _ 1 stale _ 1 1 stale
    promql_expr_test:
      - {expr: *ever, eval_time: 15m}

  - name: a long outage fires one alert, which ends with it
    interval: 1m
    input_series:
      - {series: 'sacctl_up', values: 1 0x9 1x4}
      - {series: 'sacctl_status_timestamp_seconds', values: 0x10 660+60x4}
      - {series: 'sacctl_queue_state{queue="a", state="active"}', values: 1 stale _x9 0 1x3}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="SacBrokerNotSeen"}', value: 1}
      - {expr: *firing, eval_time: 11m}
      - {expr: *firing, eval_time: 15m}

  - name: what lasts is reported
    interval: 1m
    input_series:
      - {series: 'sacctl_up', values: 1x11}
      - {series: 'sacctl_source_up{source="api"}', values: 0x11}
      - {series: 'sacctl_progress_unknown{queue="f"}', values: 1x11}
      - {series: 'sacctl_queue_missing{queue="typo"}', values: 1x11}
      - {series: 'sacctl_queue_state{queue="a", state="active"}', values: 0x11}
      - {series: 'sacctl_queue_state{queue="a.parked", state="active"}', values: 0x11}
      - {series: 'sacctl_finding{queue="b", code="stuck", severity="critical"}', values: 1x11}
      - {series: 'sacctl_finding{queue="c", code="no-standby", severity="warning"}', values: 1x11}
      - {series: 'sacctl_finding{queue="d", code="one-host", severity="note"}', values: 1x11}
      - {series: 'sacctl_finding{queue="e", code="flapping", severity="warning"}', values: 1x11}
    promql_expr_test:
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="SacSourceDown"}', value: 1}
          - {labels: '{alertname="SacQueueProgressUnknown", queue="f"}', value: 1}
          - {labels: '{alertname="SacQueueMissing", queue="typo"}', value: 1}
          - {labels: '{alertname="SacQueueHasNoActiveConsumer", queue="a"}', value: 1}
          - {labels: '{alertname="SacQueueCritical", queue="b"}', value: 1}
          - {labels: '{alertname="SacQueueWarning", queue="c"}', value: 1}
          - {labels: '{alertname="SacActiveConsumerFlaps", queue="e"}', value: 1}

  - name: a hung consumer that then loses its connection pages two minutes after it hung
    interval: 1m
    input_series:
      - {series: 'sacctl_finding{vhost="/", queue="a", code="stuck", severity="critical"}', values: 1 1 stale}
      - {series: 'sacctl_finding{vhost="/", queue="a", code="no-consumer", severity="critical"}', values: _ _ 1x3}
      - {series: 'sacctl_finding{vhost="/", queue="a", code="parked", severity="warning"}', values: 1x5}
    alert_rule_test:
      - alertname: SacQueueCritical
        eval_time: 2m
        exp_alerts:
          - exp_labels: {vhost: /, queue: a, severity: critical}
            exp_annotations: {summary: "a: no-consumer. Run sacctl status for the fix."}

  - name: a moment with no confirmed consumer does not restart the two minutes, and a recovery does
    interval: 1m
    input_series:
      - {series: 'sacctl_finding{queue="a", code="stuck", severity="critical"}', values: 1 stale}
      - {series: 'sacctl_queue_state{queue="a", state="unconfirmed"}', values: 0 1 0}
      - {series: 'sacctl_finding{queue="a", code="no-consumer", severity="critical"}', values: _ _ 1}
      - {series: 'sacctl_finding{queue="b", code="stuck", severity="critical"}', values: 1 stale 1}
      - {series: 'sacctl_queue_state{queue="b", state="unconfirmed"}', values: 0 0 0}
      - {series: 'sacctl_queue_state{queue="c", state="unconfirmed"}', values: 1 1 1}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="SacQueueCritical", queue="a"}', value: 1}

  - name: an alert that outlasts its finding says why
    interval: 1m
    input_series:
      - {series: 'sacctl_finding{queue="a", code="stuck", severity="critical"}', values: 1 1 stale}
      - {series: 'sacctl_queue_state{queue="a", state="unconfirmed"}', values: 0 0 1}
    alert_rule_test:
      - alertname: SacQueueCritical
        eval_time: 2m
        exp_alerts:
          - exp_labels: {queue: a, severity: critical}
            exp_annotations: {summary: "a: its consumers are changing. Run sacctl status for the fix."}

  - name: held keys warn once, and are critical near the limit
    interval: 1m
    input_series:
      - {series: 'sacctl_up', values: 1x11}
      - {series: 'sacctl_held_messages{queue="a"}', values: 45000x11}
      - {series: 'sacctl_finding{queue="a", code="held", severity="warning"}', values: 1x11}
      - {series: 'sacctl_queue_state{queue="a.held", state="active"}', values: 0x11}
      - {series: 'sacctl_finding{queue="a.held", code="held-queue", severity="note"}', values: 1x11}
      - {series: 'sacctl_finding{queue="brief", code="held", severity="warning"}', values: _x5 1x5}
      - {series: 'sacctl_held_messages{queue="many"}', values: 45001x11}
      - {series: 'sacctl_held_bytes{queue="large"}', values: 210000000x11}
    promql_expr_test:
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="SacKeysHeld", queue="a"}', value: 1}
          - {labels: '{alertname="SacHeldNearLimit", queue="many"}', value: 1}
          - {labels: '{alertname="SacHeldNearLimit", queue="large"}', value: 1}

  - name: a text file flaps by its names, and goes stale
    interval: 1m
    input_series:
      - {series: 'sacctl_status_timestamp_seconds', values: 0+60x3 180x6}
      - {series: 'sacctl_queue_state{queue="a", state="active"}', values: 1x10}
      - {series: 'sacctl_active_consumer{queue="a", consumer="1"}', values: 1 stale}
      - {series: 'sacctl_active_consumer{queue="a", consumer="2"}', values: _ 1 stale}
      - {series: 'sacctl_active_consumer{queue="a", consumer="3"}', values: _ _ 1 stale}
      - {series: 'sacctl_active_consumer{queue="a", consumer="4"}', values: _ _ _ 1x7}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="SacActiveConsumerFlaps", queue="a"}', value: 1}
          - {labels: '{alertname="SacMetricsStale"}', value: 1}

  - name: nothing is scraped
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="SacMetricsMissing"}', value: 1}

  - name: a crash loop fires at once where a delivery limit can drop the message
    interval: 1m
    input_series:
      - {series: 'sacctl_queue_state{queue="a", state="active"}', values: 1x10}
      - {series: 'sacctl_delivery_limit{queue="a"}', values: 20x10}
      - {series: 'sacctl_finding{queue="a", code="crash-loop", severity="critical"}', values: _ 1 stale}
      - {series: 'sacctl_finding{queue="b", code="crash-loop", severity="critical"}', values: _ 1 stale}
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples:
          - {labels: '{alertname="SacMessageMayBeDropped", queue="a"}', value: 1}
      - {expr: *firing, eval_time: 8m}

  - name: a dead-letter queue needs no consumer
    interval: 1m
    input_series:
      - {series: 'sacctl_queue_state{queue="a_error", state="active"}', values: 0x10}
      - {series: 'sacctl_finding{queue="a_error", code="dead-letter-queue", severity="note"}', values: 1x10}
    promql_expr_test:
      - {expr: *ever, eval_time: 10m}
