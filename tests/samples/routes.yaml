# A main ConfigMap, and Services that expose themselves.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tcp-services
  namespace: tailport
data:
  db.5432: data/postgres:sql # a named port
  1883: iot/broker:1883::PROXY
---
apiVersion: v1
kind: Service
metadata:
  name: postgres
  namespace: data
  annotations:
    tailport.dev/expose: "true"
spec:
  selector:
    app: postgres
  ports:
    - name: sql
      port: 5432
    - name: stats
      port: 8125
      protocol: UDP
