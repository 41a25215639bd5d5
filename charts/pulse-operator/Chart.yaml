apiVersion: v2
name: pulse-operator
description: Durable pub/sub on MongoDB. Runs the workers that PulseSubscription resources declare.
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
keywords: [mongodb, pubsub, operator]
