# Lines of the main ConfigMaps.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tcp-services
  namespace: tailport
  annotations:
    tags.tailport.dev/db: tag:db
    allow.tailport.dev/admin: ada@example.com, tag:admin
    tls-secret.tailport.dev/secure: own
data:
  "81": data/db:5432
  db.5432: data/db:sql
  db.5433: db.data.svc.cluster.local:5432::PROXYv2
  db.5434: data/missing:5432
  db.5435: not a target
  admin.22: data/db:sql
  secure.443: data/web:80::HTTPS
  secure.80: data/web:80::HTTP
  secure.5432: data/db:sql::TLS
  outside.443: data/outside:443
---
apiVersion: v1
kind: ConfigMap
metadata: {name: udp-services, namespace: tailport}
data:
  db.53: data/db:dns
---
apiVersion: tailport.dev/v1alpha1
kind: ProxyGroup
metadata: {name: default}
spec: {type: ingress, allowExternalBackends: true}
---
apiVersion: v1
kind: Service
metadata: {name: outside, namespace: data}
spec: {type: ExternalName, externalName: outside.example.com}
---
apiVersion: v1
kind: Service
metadata: {name: db, namespace: data}
spec: {clusterIP: 10.96.0.1, selector: {app: db}, ports: [{name: sql, port: 5432}, {name: dns, port: 53, protocol: UDP}]}
---
apiVersion: v1
kind: Service
metadata: {name: web, namespace: data}
spec: {clusterIP: 10.96.0.2, selector: {app: web}, ports: [{port: 80}]}
