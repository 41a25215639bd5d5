# Generated from the types in src/crd by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: pulsesubscriptions.pulse-operator.dev
spec:
  group: pulse-operator.dev
  names:
    kind: PulseSubscription
    plural: pulsesubscriptions
    shortNames:
    - psub
    singular: pulsesubscription
  scope: Namespaced
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A consumer group's durable subscription to a Pulse topic in MongoDB.
        properties:
          spec:
            description: The subscription, and the workers that deliver its events.
            properties:
              backlogThreshold:
                default: {}
                description: When `BacklogHealthy` turns false.
                properties:
                  maxAgeSeconds:
                    default: 300
                    description: The greatest healthy age of the oldest event that is still owed.
                    format: int64
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  maxEvents:
                    description: The greatest healthy number of events that are still owed.
                    format: int64
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                type: object
              batchSize:
                description: >-
                  Send up to this many events a call, as a JSON array. A stored setting; adding
                  or removing it also rolls the workers.
                format: int64
                maximum: 10000
                minimum: 1
                type: integer
              changeStream:
                default: false
                description: "Always wake at once through a change stream, which slows every write in the deployment a little. Without this, a topic uses one while it has under 100 events a second: in a pool always, and alone from 10 a second."
                type: boolean
              configVersion:
                default: 0
                description: >-
                  The version of the stored settings. The highest wins, so raise it with every
                  change to one.
                format: int64
                maximum: 9007199254740991
                minimum: 0
                type: integer
              consumerGroup:
                description: The group that receives each event once. Immutable.
                maxLength: 255
                minLength: 1
                type: string
                x-kubernetes-validations:
                - rule: self == oldSelf
                  message: "consumerGroup is immutable: create another resource"
              deletionPolicy:
                default: Retain
                description: "What deleting this resource does in MongoDB: `Retain` leaves everything, and `Delete` removes the subscription document and its deliveries. Events always stay."
                enum:
                - Retain
                - Delete
                type: string
              delivery:
                default: at-least-once
                description: "`at-least-once`, or `at-most-once`, which never retries. A stored setting."
                enum:
                - at-least-once
                - at-most-once
                type: string
              historyRetentionMs:
                default: 604800000
                description: How long dead letters are kept; 0 keeps them for ever.
                format: int64
                maximum: 3153600000000
                minimum: 0
                type: integer
              lockTimeoutMs:
                default: 30000
                description: How long a crashed worker's deliveries wait before another takes them.
                format: int64
                maximum: 86400000
                minimum: 1000
                type: integer
              maxConcurrency:
                default: 16
                description: Calls in flight per worker.
                format: int64
                maximum: 10000
                minimum: 1
                type: integer
              maxRetries:
                description: "Retries before an event becomes a dead letter: 3 if absent, or 0 under `at-most-once`. A stored setting."
                format: int64
                maximum: 2147483647
                minimum: 0
                type: integer
              mongodb:
                description: Where the events are.
                properties:
                  collectionPrefix:
                    default: orionjs.pulse
                    description: >-
                      The collections are `PREFIX.events`, `PREFIX.subscriptions` and
                      `PREFIX.deliveries`. Immutable.
                    maxLength: 120
                    pattern: ^[^$\x00]+$
                    type: string
                  database:
                    description: The database, if not the URI's. Immutable.
                    maxLength: 63
                    pattern: ^[^/\\. "$\x00]+$
                    type: string
                  secretRef:
                    description: >-
                      The Secret, in this namespace, that holds the connection URI. Its optional keys
                      `ca.crt`, `tls.crt` and `tls.key` carry TLS files.
                    properties:
                      key:
                        default: uri
                        description: The key that holds the URI.
                        maxLength: 253
                        pattern: ^\.?[-_a-zA-Z0-9][-._a-zA-Z0-9]*$
                        type: string
                      name:
                        description: The Secret's name.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                    required:
                    - name
                    type: object
                required:
                - secretRef
                type: object
                x-kubernetes-validations:
                - rule: "(has(self.database) ? has(oldSelf.database) && self.database == oldSelf.database : !has(oldSelf.database)) && self.collectionPrefix == oldSelf.collectionPrefix"
                  message: "database and collectionPrefix are immutable: create another resource"
              offsetReset:
                default: latest
                description: "Where a new subscription starts: `latest` or `earliest`. A stored setting, which acts only when the subscription document is created."
                enum:
                - latest
                - earliest
                type: string
              ordered:
                description: >-
                  Deliver one event at a time, in order, across all replicas. If absent, the
                  stored value stays; a new subscription is unordered. A stored setting.
                type: boolean
              orderingKey:
                description: "`headers.NAME` or `data.PATH`: events with the same value are delivered in order, and the others concurrently. A stored setting."
                maxLength: 255
                pattern: ^(headers\..+|data(\.[^.]+)+)$
                type: string
              paused:
                default: false
                description: >-
                  Stop claiming. Events wait, up to their time to live. Only this resource's own
                  workers heed it.
                type: boolean
              pollIntervalMs:
                default: 500
                description: >-
                  The longest wait between two polls for new events. While a change stream
                  announces them, it is ten times as long, up to 5 s.
                format: int64
                maximum: 86400000
                minimum: 1
                type: integer
              retryBackoffMultiplier:
                default: 2.0
                description: How many times longer each further retry waits. A stored setting.
                format: double
                type: number
                x-kubernetes-validations:
                - rule: self > 0.0
                  message: must be more than 0
              retryDelayMs:
                default: 1000
                description: The wait before the first retry. A stored setting.
                format: int64
                maximum: 9007199254740991
                minimum: 0
                type: integer
              retryMaxDelayMs:
                description: >-
                  The wait stops growing here; if absent, it has no limit. Node Pulse ignores it.
                  A stored setting.
                format: int64
                maximum: 3153600000000
                minimum: 1
                type: integer
              rollout:
                default: {}
                description: How a change reaches the workers.
                properties:
                  canary:
                    default: {}
                    description: How the canary is judged.
                    properties:
                      durationSeconds:
                        default: 30
                        description: How long it must have been ready.
                        format: int64
                        maximum: 86400
                        minimum: 0
                        type: integer
                      idleSeconds:
                        default: 120
                        description: >-
                          After this long, a ready canary is judged on the deliveries that it has had,
                          even none.
                        format: int64
                        maximum: 86400
                        minimum: 0
                        type: integer
                      manual:
                        default: false
                        description: Wait for `pulse rollout promote` once the canary has passed.
                        type: boolean
                      maxErrorRate:
                        default: 0.05
                        description: How far its share of failures may exceed the stable pods'.
                        format: double
                        maximum: 1
                        minimum: 0
                        type: number
                      maxQueuedOperations:
                        default: 50
                        description: Promotion waits while more operations than this are queued in MongoDB.
                        format: int64
                        maximum: 1000000
                        minimum: 0
                        type: integer
                      maxReplicationLagSeconds:
                        default: 10
                        description: Promotion waits while a secondary is further behind than this.
                        format: int64
                        maximum: 86400
                        minimum: 0
                        type: integer
                      minDeliveries:
                        default: 20
                        description: How many deliveries the canary must have tried.
                        format: int64
                        maximum: 1000000
                        minimum: 1
                        type: integer
                    type: object
                  progressDeadlineSeconds:
                    default: 600
                    description: >-
                      How long a step may wait for pods or for a healthy database. Index builds and
                      manual waits do not count.
                    format: int64
                    maximum: 86400
                    minimum: 1
                    type: integer
                  strategy:
                    default: Canary
                    description: "`Canary` tries one new pod first. `Rolling` does not. `Drain` stops every worker, stores the settings and then starts the new ones."
                    enum:
                    - Canary
                    - Rolling
                    - Drain
                    type: string
                type: object
              sink:
                description: >-
                  The HTTP service that receives the events. Without it, Node services consume,
                  and the workers only discover and maintain.
                properties:
                  envelope:
                    description: "`echoes` sends `data.params` in place of `data`."
                    enum:
                    - echoes
                    type: string
                  format:
                    default: cloudevents
                    description: "`cloudevents` (binary mode), or `pulse`: the object that a Node handler gets."
                    enum:
                    - cloudevents
                    - pulse
                    type: string
                  headers:
                    description: Headers added to every call.
                    items:
                      properties:
                        name:
                          description: The header's name.
                          maxLength: 255
                          pattern: ^[-!#$%&'*+.^_`|~0-9A-Za-z]+$
                          type: string
                        secretRef:
                          description: The Secret that holds its value.
                          properties:
                            key:
                              description: The key in it.
                              maxLength: 253
                              pattern: ^\.?[-_a-zA-Z0-9][-._a-zA-Z0-9]*$
                              type: string
                            name:
                              description: The Secret's name.
                              maxLength: 253
                              pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                              type: string
                          required:
                          - key
                          - name
                          type: object
                        value:
                          description: Its value, which anyone who can read this resource or its pods can see.
                          maxLength: 1024
                          pattern: ^[\t -~]*$
                          type: string
                      required:
                      - name
                      type: object
                    maxItems: 64
                    type: array
                    x-kubernetes-validations:
                    - rule: self.all(header, has(header.value) != has(header.secretRef))
                      message: each header needs either value or secretRef
                  signingSecretRef:
                    description: Sign calls as Standard Webhooks, with the `whsec_` key in this Secret.
                    properties:
                      key:
                        description: The key in it.
                        maxLength: 253
                        pattern: ^\.?[-_a-zA-Z0-9][-._a-zA-Z0-9]*$
                        type: string
                      name:
                        description: The Secret's name.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                    required:
                    - key
                    - name
                    type: object
                  timeoutMs:
                    default: 30000
                    description: How long a call may take.
                    format: int64
                    maximum: 86400000
                    minimum: 1
                    type: integer
                  tlsSecretRef:
                    description: >-
                      A Secret with the sink's CA (`ca.crt`), a client certificate (`tls.crt` and
                      `tls.key`), or both.
                    properties:
                      name:
                        description: The Secret's name.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                    required:
                    - name
                    type: object
                  url:
                    description: Where events are posted. Credentials belong in `headers`, not here.
                    maxLength: 2048
                    pattern: ^https?://[^\s/?#@]+([/?#]\S*)?$
                    type: string
                required:
                - url
                type: object
              topic:
                description: The topic to receive. Immutable.
                maxLength: 255
                minLength: 1
                type: string
                x-kubernetes-validations:
                - rule: self == oldSelf
                  message: "topic is immutable: create another resource"
              workers:
                default: {}
                description: The worker pods.
                properties:
                  image:
                    description: "The workers' image, if not the operator's default: a pinned release, or a service built on the library."
                    maxLength: 512
                    pattern: ^\S+$
                    type: string
                  podTemplate:
                    description: "A pod template (`metadata` and `spec`) to merge into the workers': sidecars, placement, a service account. Lists of named items merge by name, and the worker's container is `worker`."
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  pool:
                    description: >-
                      A PulseWorkerPool in this namespace, whose pods run this subscription. The
                      other fields of `workers` then belong on the pool.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                  replicas:
                    default: 1
                    description: How many workers run; 0 is allowed. Leave it out when an autoscaler sets it.
                    format: int64
                    maximum: 1000
                    minimum: 0
                    type: integer
                  resources:
                    description: >-
                      The worker container's `requests` and `limits`, as in a pod. If absent, it
                      requests 10m of CPU and 64Mi of memory.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                x-kubernetes-validations:
                - rule: "!has(self.pool) || (self.replicas == 1 && !has(self.image) && !has(self.resources) && !has(self.podTemplate))"
                  message: "a member of a pool has no pods of its own: set replicas, image, resources and podTemplate on the PulseWorkerPool"
            required:
            - consumerGroup
            - mongodb
            - topic
            type: object
            x-kubernetes-validations:
            - rule: self.delivery != 'at-most-once' || self.?maxRetries.orValue(0) == 0
              message: "at-most-once never retries: leave maxRetries out, or set it to 0"
            - rule: "!has(self.orderingKey) || !self.?ordered.orValue(false)"
              message: "orderingKey cannot be combined with ordered: true, which orders all events"
            - rule: "!has(self.orderingKey) || !has(self.batchSize)"
              message: orderingKey cannot be combined with batchSize
          status:
            description: What the operator last saw and did.
            properties:
              backlog:
                description: >-
                  The events that are still owed. For a pool, the sum over its members that are
                  not paused.
                properties:
                  approximate:
                    description: Counting stopped at a limit, so the figures are lower bounds.
                    type: boolean
                  deadLetters:
                    description: Events that were given up on.
                    format: int64
                    minimum: 0
                    type: integer
                  expired:
                    description: >-
                      Events that expired while they were owed. Present for 24 hours after the last
                      such loss.
                    properties:
                      events:
                        description: How many are known to be lost.
                        format: int64
                        minimum: 0
                        type: integer
                      from:
                        description: The start of the period in which they were published.
                        format: date-time
                        type: string
                      maybeMore:
                        description: Others may have expired without being counted.
                        type: boolean
                      message:
                        description: The same, in a sentence.
                        type: string
                      until:
                        description: Its end.
                        format: date-time
                        type: string
                    required:
                    - events
                    - from
                    - maybeMore
                    - message
                    - until
                    type: object
                  inFlight:
                    description: Events that a worker has claimed. Most calls end before they are counted here.
                    format: int64
                    minimum: 0
                    type: integer
                  oldestEventTime:
                    description: When the oldest owed event was published.
                    format: date-time
                    type: string
                  pending:
                    description: Events that wait for a worker or for their next attempt.
                    format: int64
                    minimum: 0
                    type: integer
                  retrying:
                    description: Pending events that have failed before.
                    format: int64
                    minimum: 0
                    type: integer
                  total:
                    description: "`undiscovered` + `pending` + `inFlight`."
                    format: int64
                    minimum: 0
                    type: integer
                  undiscovered:
                    description: >-
                      Events that have no delivery yet. That includes the calls of about the last 250
                      ms.
                    format: int64
                    minimum: 0
                    type: integer
                required:
                - approximate
                - deadLetters
                - inFlight
                - pending
                - retrying
                - total
                - undiscovered
                type: object
              conditions:
                description: "`Ready`, `Reconciling`, `Stalled` and `WorkersAvailable`. A subscription also has `IndexesReady`, `ConfigSynced` and `BacklogHealthy`, and a pool `MembersHealthy`."
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              configVersion:
                description: The version stored in MongoDB.
                format: int64
                minimum: 0
                type: integer
              database:
                description: The database that holds the subscription.
                type: string
              handled:
                description: The annotations that have been acted on. Each value acts once.
                properties:
                  abort:
                    description: The value of `pulse-operator.dev/abort`.
                    type: string
                  promote:
                    description: The value of `pulse-operator.dev/promote`.
                    type: string
                  retry:
                    description: The value of `pulse-operator.dev/retry`.
                    type: string
                  takeOver:
                    description: The value of `pulse-operator.dev/take-over`.
                    type: string
                type: object
              message:
                description: The same, in a sentence.
                type: string
              nodeConsumerActive:
                description: >-
                  True if a Node service was seen consuming in the last five minutes. It is never
                  false, because an idle Node consumer leaves no trace.
                type: boolean
              nodeLastSeen:
                description: >-
                  When a Node service was last seen, to the minute. It may have been running ever
                  since.
                format: date-time
                type: string
              observedGeneration:
                default: -1
                description: >-
                  The generation that this status describes; -1 until the operator has seen the
                  resource.
                format: int64
                type: integer
              pools:
                description: The pools that are to run this subscription. During a move there are two.
                items:
                  properties:
                    config:
                      description: What the pool's pods are told of it, as JSON.
                      type: string
                    pool:
                      description: The pool's name.
                      type: string
                    revision:
                      description: The subscription's revision that the pool is to run.
                      type: string
                  required:
                  - config
                  - pool
                  - revision
                  type: object
                type: array
              position:
                description: >-
                  The last known position in the topic, from which a deleted subscription
                  document is made again.
                properties:
                  eventId:
                    description: The event's id.
                    type: string
                  increment:
                    description: Its increment.
                    format: int64
                    minimum: 0
                    type: integer
                  seconds:
                    description: The seconds of the event's `sequence`; 0 at the start of the topic.
                    format: int64
                    minimum: 0
                    type: integer
                required:
                - eventId
                - increment
                - seconds
                type: object
              provenSink:
                description: >-
                  A hash of the sink and the handler that the subscription began with, or that
                  last took an event.
                type: string
              readyReplicas:
                default: 0
                description: Those of them that are ready.
                format: int64
                minimum: 0
                type: integer
              reason:
                description: >-
                  The worst thing that is true, as the reason of a condition or `UpgradeFailed`;
                  or else `Ready`.
                type: string
              replicas:
                default: 0
                description: Worker pods, not counting a canary.
                format: int64
                minimum: 0
                type: integer
              rollout:
                description: The current or last rollout.
                properties:
                  canary:
                    description: The canary's figures.
                    properties:
                      baseline:
                        description: What they had delivered before the canary.
                        properties:
                          failures:
                            description: Calls that failed.
                            format: int64
                            minimum: 0
                            type: integer
                          successes:
                            description: Calls that succeeded.
                            format: int64
                            minimum: 0
                            type: integer
                        required:
                        - failures
                        - successes
                        type: object
                      failures:
                        description: Calls that failed.
                        format: int64
                        minimum: 0
                        type: integer
                      promotion:
                        description: Why it was promoted, once it has been.
                        type: string
                      readySince:
                        description: Since when the canary has been ready.
                        format: date-time
                        type: string
                      stable:
                        description: What the stable pods have delivered meanwhile.
                        properties:
                          failures:
                            description: Calls that failed.
                            format: int64
                            minimum: 0
                            type: integer
                          successes:
                            description: Calls that succeeded.
                            format: int64
                            minimum: 0
                            type: integer
                        required:
                        - failures
                        - successes
                        type: object
                      successes:
                        description: Calls that succeeded.
                        format: int64
                        minimum: 0
                        type: integer
                    required:
                    - baseline
                    - failures
                    - stable
                    - successes
                    type: object
                  drained:
                    description: No worker runs until the settings are stored.
                    type: boolean
                  indexes:
                    description: The index builds that are waited for.
                    items:
                      properties:
                        name:
                          description: The index's name.
                          type: string
                        percent:
                          description: How much of the build's current stage is done, if MongoDB says.
                          format: int64
                          minimum: 0
                          type: integer
                      required:
                      - name
                      type: object
                    type: array
                  message:
                    description: The same, in a sentence.
                    type: string
                  phase:
                    description: "`WaitingForIndexes`, `Queued`, `Canary`, `Draining`, `Rolling`, `Committing`, `Complete` or `Aborted`."
                    enum:
                    - WaitingForIndexes
                    - Queued
                    - Canary
                    - Draining
                    - Rolling
                    - Committing
                    - Complete
                    - Aborted
                    type: string
                  progressingSince:
                    description: When the progress deadline began to run. Absent while it does not.
                    format: date-time
                    type: string
                  reason:
                    description: What the rollout waits for, or how it ended, in one word.
                    type: string
                  revision:
                    description: "The revision that is being rolled out, or was aborted: a hash of the pod template."
                    type: string
                  since:
                    description: When the phase began.
                    format: date-time
                    type: string
                  specHash:
                    description: A hash of the fields of `spec` that made `revision`.
                    type: string
                  stableRevision:
                    description: The revision that last rolled out in full.
                    type: string
                  stableSpecHash:
                    description: A hash of the fields of `spec` that made `stableRevision`.
                    type: string
                  stableTemplate:
                    description: >-
                      The stable revision's pod template, or its entry of `pools`, as JSON. The
                      workers are put right from it.
                    type: string
                  upgrade:
                    description: >-
                      The rollout comes from an upgrade of the operator alone. It takes its turn, and
                      leaves `Ready` as it is.
                    type: boolean
                required:
                - message
                - phase
                - reason
                - revision
                - since
                type: object
              selector:
                description: The label selector of those pods.
                type: string
              settings:
                description: The settings stored in MongoDB.
                properties:
                  batchSize:
                    description: The most events in a batch.
                    format: int64
                    minimum: 0
                    type: integer
                  delivery:
                    description: The delivery guarantee.
                    enum:
                    - at-least-once
                    - at-most-once
                    type: string
                  maxRetries:
                    description: Retries before a dead letter.
                    format: int64
                    minimum: 0
                    type: integer
                  offsetReset:
                    description: Where the subscription started.
                    enum:
                    - latest
                    - earliest
                    type: string
                  ordered:
                    description: Whether events are delivered one at a time.
                    type: boolean
                  orderingKey:
                    description: The key within which they are.
                    type: string
                  retryBackoffMultiplier:
                    description: The growth of that wait.
                    format: double
                    type: number
                  retryDelayMs:
                    description: The wait before the first retry.
                    format: double
                    type: number
                  retryMaxDelayMs:
                    description: The limit of that growth.
                    format: int64
                    minimum: 0
                    type: integer
                required:
                - delivery
                - maxRetries
                - offsetReset
                - ordered
                - retryBackoffMultiplier
                - retryDelayMs
                type: object
            type: object
            default:
              observedGeneration: -1
        required:
        - spec
        title: PulseSubscription
        type: object
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 63
          message: "metadata.name: must be at most 63 characters long"
        - rule: "!has(self.status) || !has(self.status.settings) || self.spec.configVersion != self.status.?configVersion.orValue(0) || (self.spec.offsetReset == self.status.settings.offsetReset && self.spec.delivery == self.status.settings.delivery && self.spec.?maxRetries.orValue(self.spec.delivery == 'at-most-once' ? 0 : 3) == self.status.settings.?maxRetries.orValue(self.status.settings.delivery == 'at-most-once' ? 0 : 3) && double(self.spec.retryDelayMs) == double(self.status.settings.retryDelayMs) && double(self.spec.retryBackoffMultiplier) == double(self.status.settings.retryBackoffMultiplier) && (has(self.spec.retryMaxDelayMs) ? has(self.status.settings.retryMaxDelayMs) && self.spec.retryMaxDelayMs == self.status.settings.retryMaxDelayMs : !has(self.status.settings.retryMaxDelayMs)) && self.spec.?ordered.orValue(self.status.settings.ordered) == self.status.settings.?ordered.orValue(self.status.settings.ordered) && (has(self.spec.orderingKey) ? has(self.status.settings.orderingKey) && self.spec.orderingKey == self.status.settings.orderingKey : !has(self.status.settings.orderingKey)) && (has(self.spec.batchSize) ? has(self.status.settings.batchSize) && self.spec.batchSize == self.status.settings.batchSize : !has(self.status.settings.batchSize))) || (self.spec.configVersion == oldSelf.spec.configVersion && self.spec.offsetReset == oldSelf.spec.offsetReset && self.spec.delivery == oldSelf.spec.delivery && self.spec.?maxRetries.orValue(self.spec.delivery == 'at-most-once' ? 0 : 3) == oldSelf.spec.?maxRetries.orValue(oldSelf.spec.delivery == 'at-most-once' ? 0 : 3) && double(self.spec.retryDelayMs) == double(oldSelf.spec.retryDelayMs) && double(self.spec.retryBackoffMultiplier) == double(oldSelf.spec.retryBackoffMultiplier) && (has(self.spec.retryMaxDelayMs) ? has(oldSelf.spec.retryMaxDelayMs) && self.spec.retryMaxDelayMs == oldSelf.spec.retryMaxDelayMs : !has(oldSelf.spec.retryMaxDelayMs)) && self.spec.?ordered.orValue(self.status.settings.ordered) == oldSelf.spec.?ordered.orValue(self.status.settings.ordered) && (has(self.spec.orderingKey) ? has(oldSelf.spec.orderingKey) && self.spec.orderingKey == oldSelf.spec.orderingKey : !has(oldSelf.spec.orderingKey)) && (has(self.spec.batchSize) ? has(oldSelf.spec.batchSize) && self.spec.batchSize == oldSelf.spec.batchSize : !has(oldSelf.spec.batchSize)))"
          message: "this configVersion is already stored with other settings: raise spec.configVersion to change them"
    served: true
    storage: true
    subresources:
      scale:
        labelSelectorPath: .status.selector
        specReplicasPath: .spec.workers.replicas
        statusReplicasPath: .status.replicas
      status: {}
    additionalPrinterColumns:
    - name: Topic
      type: string
      jsonPath: .spec.topic
      priority: 0
    - name: Group
      type: string
      jsonPath: .spec.consumerGroup
      priority: 0
    - name: Pool
      type: string
      jsonPath: .spec.workers.pool
      priority: 1
    - name: Version
      type: integer
      jsonPath: .status.configVersion
      priority: 0
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
      priority: 0
    - name: Workers
      type: integer
      jsonPath: .status.readyReplicas
      priority: 0
    - name: Backlog
      type: integer
      jsonPath: .status.backlog.total
      priority: 0
    - name: Oldest
      type: date
      jsonPath: .status.backlog.oldestEventTime
      priority: 0
    - name: Dead
      type: integer
      jsonPath: .status.backlog.deadLetters
      priority: 0
    - name: Reason
      type: string
      jsonPath: .status.reason
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    - name: Rollout
      type: string
      jsonPath: .status.rollout.phase
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: pulseworkerpools.pulse-operator.dev
spec:
  group: pulse-operator.dev
  names:
    kind: PulseWorkerPool
    plural: pulseworkerpools
    shortNames:
    - ppool
    singular: pulseworkerpool
  scope: Namespaced
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: One Deployment of workers for many PulseSubscriptions.
        properties:
          spec:
            description: The pods that run all the subscriptions that name this pool.
            properties:
              image:
                description: "The workers' image, if not the operator's default: a pinned release, or a service built on the library."
                maxLength: 512
                pattern: ^\S+$
                type: string
              podTemplate:
                description: >-
                  A pod template to merge into the workers', as a subscription's
                  `workers.podTemplate` is.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              replicas:
                default: 1
                description: >-
                  How many pods run, each with every member; 0 is allowed. Leave it out when an
                  autoscaler sets it.
                format: int64
                maximum: 1000
                minimum: 0
                type: integer
              resources:
                description: >-
                  The worker container's `requests` and `limits`, as in a pod. If absent, it
                  requests 10m of CPU and 128Mi of memory.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              rollout:
                default: {}
                description: >-
                  How a change of this resource reaches the pods. It has the fields of a
                  subscription's `rollout`.
                properties:
                  canary:
                    default: {}
                    description: How the canary is judged.
                    properties:
                      durationSeconds:
                        default: 30
                        description: How long it must have been ready.
                        format: int64
                        maximum: 86400
                        minimum: 0
                        type: integer
                      idleSeconds:
                        default: 120
                        description: >-
                          After this long, a ready canary is judged on the deliveries that it has had,
                          even none.
                        format: int64
                        maximum: 86400
                        minimum: 0
                        type: integer
                      manual:
                        default: false
                        description: Wait for `pulse rollout promote` once the canary has passed.
                        type: boolean
                      maxErrorRate:
                        default: 0.05
                        description: How far its share of failures may exceed the stable pods'.
                        format: double
                        maximum: 1
                        minimum: 0
                        type: number
                      maxQueuedOperations:
                        default: 50
                        description: Promotion waits while more operations than this are queued in MongoDB.
                        format: int64
                        maximum: 1000000
                        minimum: 0
                        type: integer
                      maxReplicationLagSeconds:
                        default: 10
                        description: Promotion waits while a secondary is further behind than this.
                        format: int64
                        maximum: 86400
                        minimum: 0
                        type: integer
                      minDeliveries:
                        default: 20
                        description: How many deliveries the canary must have tried.
                        format: int64
                        maximum: 1000000
                        minimum: 1
                        type: integer
                    type: object
                  progressDeadlineSeconds:
                    default: 600
                    description: >-
                      How long a step may wait for pods or for a healthy database. Index builds and
                      manual waits do not count.
                    format: int64
                    maximum: 86400
                    minimum: 1
                    type: integer
                  strategy:
                    default: Canary
                    description: "`Canary` tries one new pod first. `Rolling` does not. `Drain` stops every worker, stores the settings and then starts the new ones."
                    enum:
                    - Canary
                    - Rolling
                    - Drain
                    type: string
                type: object
              workerCount:
                description: >-
                  The most calls in flight in one pod, over all members. If absent, only each
                  member's `maxConcurrency` limits them.
                format: int64
                maximum: 1000000
                minimum: 1
                type: integer
            type: object
            default: {}
          status:
            description: What the operator last saw and did.
            properties:
              backlog:
                description: >-
                  The events that are still owed. For a pool, the sum over its members that are
                  not paused.
                properties:
                  approximate:
                    description: Counting stopped at a limit, so the figures are lower bounds.
                    type: boolean
                  deadLetters:
                    description: Events that were given up on.
                    format: int64
                    minimum: 0
                    type: integer
                  expired:
                    description: >-
                      Events that expired while they were owed. Present for 24 hours after the last
                      such loss.
                    properties:
                      events:
                        description: How many are known to be lost.
                        format: int64
                        minimum: 0
                        type: integer
                      from:
                        description: The start of the period in which they were published.
                        format: date-time
                        type: string
                      maybeMore:
                        description: Others may have expired without being counted.
                        type: boolean
                      message:
                        description: The same, in a sentence.
                        type: string
                      until:
                        description: Its end.
                        format: date-time
                        type: string
                    required:
                    - events
                    - from
                    - maybeMore
                    - message
                    - until
                    type: object
                  inFlight:
                    description: Events that a worker has claimed. Most calls end before they are counted here.
                    format: int64
                    minimum: 0
                    type: integer
                  oldestEventTime:
                    description: When the oldest owed event was published.
                    format: date-time
                    type: string
                  pending:
                    description: Events that wait for a worker or for their next attempt.
                    format: int64
                    minimum: 0
                    type: integer
                  retrying:
                    description: Pending events that have failed before.
                    format: int64
                    minimum: 0
                    type: integer
                  total:
                    description: "`undiscovered` + `pending` + `inFlight`."
                    format: int64
                    minimum: 0
                    type: integer
                  undiscovered:
                    description: >-
                      Events that have no delivery yet. That includes the calls of about the last 250
                      ms.
                    format: int64
                    minimum: 0
                    type: integer
                required:
                - approximate
                - deadLetters
                - inFlight
                - pending
                - retrying
                - total
                - undiscovered
                type: object
              conditions:
                description: "`Ready`, `Reconciling`, `Stalled` and `WorkersAvailable`. A subscription also has `IndexesReady`, `ConfigSynced` and `BacklogHealthy`, and a pool `MembersHealthy`."
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              handled:
                description: The annotations that have been acted on. Each value acts once.
                properties:
                  abort:
                    description: The value of `pulse-operator.dev/abort`.
                    type: string
                  promote:
                    description: The value of `pulse-operator.dev/promote`.
                    type: string
                  retry:
                    description: The value of `pulse-operator.dev/retry`.
                    type: string
                  takeOver:
                    description: The value of `pulse-operator.dev/take-over`.
                    type: string
                type: object
              members:
                description: How many subscriptions name this pool.
                format: int64
                minimum: 0
                type: integer
              message:
                description: The same, in a sentence.
                type: string
              observedGeneration:
                default: -1
                description: >-
                  The generation that this status describes; -1 until the operator has seen the
                  resource.
                format: int64
                type: integer
              readyMembers:
                description: Those of them that are Ready.
                format: int64
                minimum: 0
                type: integer
              readyReplicas:
                default: 0
                description: Those of them that are ready.
                format: int64
                minimum: 0
                type: integer
              reason:
                description: >-
                  The worst thing that is true, as the reason of a condition or `UpgradeFailed`;
                  or else `Ready`.
                type: string
              replicas:
                default: 0
                description: Worker pods, not counting a canary.
                format: int64
                minimum: 0
                type: integer
              rollout:
                description: The current or last rollout.
                properties:
                  canary:
                    description: The canary's figures.
                    properties:
                      baseline:
                        description: What they had delivered before the canary.
                        properties:
                          failures:
                            description: Calls that failed.
                            format: int64
                            minimum: 0
                            type: integer
                          successes:
                            description: Calls that succeeded.
                            format: int64
                            minimum: 0
                            type: integer
                        required:
                        - failures
                        - successes
                        type: object
                      failures:
                        description: Calls that failed.
                        format: int64
                        minimum: 0
                        type: integer
                      promotion:
                        description: Why it was promoted, once it has been.
                        type: string
                      readySince:
                        description: Since when the canary has been ready.
                        format: date-time
                        type: string
                      stable:
                        description: What the stable pods have delivered meanwhile.
                        properties:
                          failures:
                            description: Calls that failed.
                            format: int64
                            minimum: 0
                            type: integer
                          successes:
                            description: Calls that succeeded.
                            format: int64
                            minimum: 0
                            type: integer
                        required:
                        - failures
                        - successes
                        type: object
                      successes:
                        description: Calls that succeeded.
                        format: int64
                        minimum: 0
                        type: integer
                    required:
                    - baseline
                    - failures
                    - stable
                    - successes
                    type: object
                  drained:
                    description: No worker runs until the settings are stored.
                    type: boolean
                  indexes:
                    description: The index builds that are waited for.
                    items:
                      properties:
                        name:
                          description: The index's name.
                          type: string
                        percent:
                          description: How much of the build's current stage is done, if MongoDB says.
                          format: int64
                          minimum: 0
                          type: integer
                      required:
                      - name
                      type: object
                    type: array
                  message:
                    description: The same, in a sentence.
                    type: string
                  phase:
                    description: "`WaitingForIndexes`, `Queued`, `Canary`, `Draining`, `Rolling`, `Committing`, `Complete` or `Aborted`."
                    enum:
                    - WaitingForIndexes
                    - Queued
                    - Canary
                    - Draining
                    - Rolling
                    - Committing
                    - Complete
                    - Aborted
                    type: string
                  progressingSince:
                    description: When the progress deadline began to run. Absent while it does not.
                    format: date-time
                    type: string
                  reason:
                    description: What the rollout waits for, or how it ended, in one word.
                    type: string
                  revision:
                    description: "The revision that is being rolled out, or was aborted: a hash of the pod template."
                    type: string
                  since:
                    description: When the phase began.
                    format: date-time
                    type: string
                  specHash:
                    description: A hash of the fields of `spec` that made `revision`.
                    type: string
                  stableRevision:
                    description: The revision that last rolled out in full.
                    type: string
                  stableSpecHash:
                    description: A hash of the fields of `spec` that made `stableRevision`.
                    type: string
                  stableTemplate:
                    description: >-
                      The stable revision's pod template, or its entry of `pools`, as JSON. The
                      workers are put right from it.
                    type: string
                  upgrade:
                    description: >-
                      The rollout comes from an upgrade of the operator alone. It takes its turn, and
                      leaves `Ready` as it is.
                    type: boolean
                required:
                - message
                - phase
                - reason
                - revision
                - since
                type: object
              selector:
                description: The label selector of those pods.
                type: string
            type: object
            default:
              observedGeneration: -1
        title: PulseWorkerPool
        type: object
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 63
          message: "metadata.name: must be at most 63 characters long"
    served: true
    storage: true
    subresources:
      scale:
        labelSelectorPath: .status.selector
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
      status: {}
    additionalPrinterColumns:
    - name: Members
      type: integer
      jsonPath: .status.members
      priority: 0
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
      priority: 0
    - name: Workers
      type: integer
      jsonPath: .status.readyReplicas
      priority: 0
    - name: Backlog
      type: integer
      jsonPath: .status.backlog.total
      priority: 0
    - name: Oldest
      type: date
      jsonPath: .status.backlog.oldestEventTime
      priority: 0
    - name: Dead
      type: integer
      jsonPath: .status.backlog.deadLetters
      priority: 0
    - name: Reason
      type: string
      jsonPath: .status.reason
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    - name: Rollout
      type: string
      jsonPath: .status.rollout.phase
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
