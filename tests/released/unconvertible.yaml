# One of the official operator's objects that cannot be converted, and one that can.
apiVersion: tailscale.com/v1alpha1
kind: Connector
metadata: {name: stopped}
spec: {exitNode: true, replicas: 0}
---
apiVersion: tailscale.com/v1alpha1
kind: ProxyClass
metadata: {name: measured}
spec: {metrics: {enable: true}}
