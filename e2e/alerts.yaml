# For `promtool test rules`. Each alert has a series that raises it and one that must not.
rule_files: [../charts/pulse-operator/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'pulse_operator_leader', values: 1x40 0x20}
      - {series: 'pulse_subscription_backlog_problem{subscription="old", reason="NearExpiry"}', values: 1x2 stale}
      - {series: 'pulse_subscription_backlog_problem{subscription="behind", reason="Lagging"}', values: 1x3 stale}
      - {series: 'pulse_subscription_backlog_problem{subscription="behind", reason="SinkUnavailable"}', values: _x4 1x6 stale}
      - {series: 'pulse_subscription_backlog_problem{subscription="blip", reason="Lagging"}', values: _x5 1x2 stale}
      - {series: 'pulse_subscription_backlog_problem{subscription="lost", reason="EventsExpired"}', values: 1x10 stale}
      - {series: 'pulse_subscription_recent_loss{subscription="lost"}', values: 0x2 1x8 0x48}
      - {series: 'pulse_subscription_condition{subscription="stalled", type="Stalled"}', values: 1x35 0x25}
      - {series: 'pulse_subscription_condition{subscription="stalled", type="Ready"}', values: 0x35 1x25}
      - {series: 'pulse_subscription_condition{subscription="waiting", type="Stalled"}', values: 0x60}
      - {series: 'pulse_subscription_condition{subscription="waiting", type="Ready"}', values: 0x35 1x25}
      - {series: 'pulse_pool_condition{pool="stalled", type="Stalled"}', values: 1x10 0x50}
      - {series: 'pulse_pool_upgrade_failed{pool="old"}', values: 0x25 1x10 0x25}
      - {series: 'pulse_subscription_upgrade_failed{subscription="fine"}', values: 0x60}
      - {series: 'pulse_worker_dead_letters_total{topic="clean"}', values: 0x60}
      - {series: 'pulse_worker_dead_letters_total{topic="later"}', values: 0x25 1x35}
      - {series: 'pulse_worker_dead_letters_total{topic="at-start"}', values: 3x60}
      - {series: 'pulse_gateway_requests_total{namespace="failing", code="201"}', values: 0+80x60}
      - {series: 'pulse_gateway_requests_total{namespace="failing", code="503"}', values: 0+20x10 200x50}
      - {series: 'pulse_gateway_requests_total{namespace="misused", code="400"}', values: 0+80x60}
    promql_expr_test:
      - expr: &firing count by (alertname, subscription, topic, namespace) (ALERTS{alertstate="firing"})
        eval_time: 1m
        exp_samples:
          - {labels: '{alertname="PulseEventsNearExpiry", subscription="old"}', value: 1}
          - {labels: '{alertname="PulseDeadLetters", topic="at-start"}', value: 1}
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="PulseEventsExpired", subscription="lost"}', value: 1}
          - {labels: '{alertname="PulseBacklogUnhealthy", subscription="behind"}', value: 1}
          - {labels: '{alertname="PulseSubscriptionStalled", subscription="stalled"}', value: 1}
          - {labels: '{alertname="PulseDeadLetters", topic="at-start"}', value: 1}
          - {labels: '{alertname="PulsePoolStalled"}', value: 1}
          - {labels: '{alertname="PulseGatewayFailing", namespace="failing"}', value: 1}
      - expr: *firing
        eval_time: 32m
        exp_samples:
          - {labels: '{alertname="PulseSubscriptionStalled", subscription="stalled"}', value: 1}
          - {labels: '{alertname="PulseSubscriptionNotReady", subscription="waiting"}', value: 1}
          - {labels: '{alertname="PulseUpgradeFailed"}', value: 1}
          - {labels: '{alertname="PulseDeadLetters", topic="later"}', value: 1}
      - expr: *firing
        eval_time: 55m
        exp_samples:
          - {labels: '{alertname="PulseOperatorDown"}', value: 1}
