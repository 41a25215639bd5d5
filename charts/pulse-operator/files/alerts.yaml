groups:
  - name: pulse
    rules:
      - alert: PulseEventsNearExpiry
        expr: pulse_subscription_backlog_problem{reason="NearExpiry"} == 1
        labels: {severity: critical}
        annotations:
          summary: Undelivered events of {{ $labels.subscription }} are about to expire and be lost.
          description: Run `pulse status {{ $labels.subscription }} -n {{ $labels.subscription_namespace }}`.
      - alert: PulseEventsExpired
        expr: pulse_subscription_recent_loss == 1
        labels: {severity: critical}
        annotations:
          summary: Events of {{ $labels.subscription }} have expired undelivered, or may have.
          description: Run `pulse status {{ $labels.subscription }} -n {{ $labels.subscription_namespace }}`. This ends 24 hours after the last loss.
      - alert: PulseBacklogUnhealthy
        # Without the reason, so that a change of reason does not restart the wait.
        expr: max without (reason) (pulse_subscription_backlog_problem{reason!="EventsExpired"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.subscription }} is behind or has stopped, or its sink fails for every event."
          description: Run `pulse status {{ $labels.subscription }} -n {{ $labels.subscription_namespace }}`.
      - alert: PulseDeadLetters
        # The second part catches the first dead letters of a new pod, which increase() cannot see.
        expr: |
          sum by (namespace, consumer_group, topic) (
            increase(pulse_worker_dead_letters_total[15m]) > 0
            or pulse_worker_dead_letters_total > 0 unless pulse_worker_dead_letters_total offset 15m
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.consumer_group }} has given up on events of {{ $labels.topic }}."
          description: Find its name with `kubectl get psub -n {{ $labels.namespace }}`, and run `pulse dead-letters list NAME -n {{ $labels.namespace }}`.
      - alert: PulseSubscriptionStalled
        expr: pulse_subscription_condition{type="Stalled"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.subscription }} needs a person."
          description: Run `kubectl describe psub {{ $labels.subscription }} -n {{ $labels.subscription_namespace }}`.
      - alert: PulseSubscriptionNotReady
        expr: |
          pulse_subscription_condition{type="Ready"} == 0
          unless ignoring (type) pulse_subscription_condition{type="Stalled"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.subscription }} has not been Ready for 30 minutes."
          description: Run `kubectl describe psub {{ $labels.subscription }} -n {{ $labels.subscription_namespace }}`.
      - alert: PulsePoolStalled
        expr: pulse_pool_condition{type="Stalled"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The pool {{ $labels.pool }} needs a person.
          description: Run `kubectl describe ppool {{ $labels.pool }} -n {{ $labels.pool_namespace }}`.
      - alert: PulseUpgradeFailed
        expr: count(pulse_subscription_upgrade_failed == 1 or pulse_pool_upgrade_failed == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The workers cannot take the operator's new image, and keep their old one.
          description: Run `pulse rollout status --all --all-namespaces`.
      - alert: PulseOperatorDown
        expr: absent(pulse_operator_leader == 1)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No Pulse operator leads.
          description: Delivery goes on, but changes wait and no backlog is watched.
      - alert: PulseGatewayFailing
        expr: |
          sum by (namespace) (rate(pulse_gateway_requests_total{code=~"429|5.."}[5m]))
          / sum by (namespace) (rate(pulse_gateway_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The Pulse gateway turns away more than 5% of requests.
          description: 503 means that MongoDB confirms no write, and 429 that too much is in flight.
