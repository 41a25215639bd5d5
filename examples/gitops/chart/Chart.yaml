apiVersion: v2
name: subscriptions
description: One service's PulseSubscriptions
version: 0.1.0
