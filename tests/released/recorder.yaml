# One of the official operator's objects that has no equivalent, and one that has.
apiVersion: tailscale.com/v1alpha1
kind: Recorder
metadata: {name: sessions}
spec: {}
---
apiVersion: tailscale.com/v1alpha1
kind: ProxyClass
metadata: {name: measured}
spec: {metrics: {enable: true}}
