# A host for each pod of a StatefulSet. The second pod is not ready.
apiVersion: v1
kind: Service
metadata: {name: kafka, namespace: a, annotations: {tailport.dev/expose: pods}}
spec: {clusterIP: None, selector: {app: kafka}, ports: [{name: broker, port: 9092}]}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: kafka, namespace: a}
spec: {serviceName: kafka, replicas: 2}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: kafka
  namespace: a
  labels:
    kubernetes.io/service-name: kafka
    endpointslice.kubernetes.io/managed-by: endpointslice-controller.k8s.io
addressType: IPv4
ports: [{name: broker, port: 9092}]
endpoints:
  - {addresses: [10.1.0.1], hostname: kafka-0}
  - {addresses: [10.1.0.2], hostname: kafka-1, conditions: {ready: false}}
