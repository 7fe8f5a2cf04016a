# A subnet router, an exit node, and a Connector with a bad route.
apiVersion: tailport.dev/v1alpha1
kind: Connector
metadata: {name: cluster}
spec: {tags: [tag:router], subnetRouter: {clusterServices: true, advertiseRoutes: [192.168.0.0/24]}}
---
apiVersion: tailport.dev/v1alpha1
kind: Connector
metadata: {name: out}
spec: {hostname: exit, exitNode: true, approveRoutes: false}
---
apiVersion: tailport.dev/v1alpha1
kind: Connector
metadata: {name: typo}
spec: {subnetRouter: {advertiseRoutes: [10.0.0.0/33]}}
