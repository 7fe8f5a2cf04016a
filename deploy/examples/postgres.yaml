# PostgreSQL on the tailnet, by an annotation. It keeps no data across restarts.
#   psql -h postgres -U postgres    (the password is in the Secret)
apiVersion: v1
kind: Namespace
metadata: {name: example-postgres}
---
apiVersion: v1
kind: Secret
metadata: {name: postgres, namespace: example-postgres}
stringData:
  POSTGRES_PASSWORD: change-me
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: postgres, namespace: example-postgres}
spec:
  selector:
    matchLabels: {app: postgres}
  template:
    metadata:
      labels: {app: postgres}
    spec:
      containers:
        - name: postgres
          image: postgres:18
          envFrom: [{secretRef: {name: postgres}}]
---
apiVersion: v1
kind: Service
metadata:
  name: postgres
  namespace: example-postgres
  annotations:
    tailport.dev/expose: "true"
    tailport.dev/hostname: postgres
spec:
  selector: {app: postgres}
  ports: [{name: sql, port: 5432}]
