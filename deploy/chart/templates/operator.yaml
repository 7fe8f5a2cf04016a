apiVersion: v1
kind: ServiceAccount
metadata:
  name: tailport
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tailport.labels" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tailport
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tailport.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels:
      app.kubernetes.io/name: tailport
      app.kubernetes.io/component: operator
  template:
    metadata:
      labels:
        {{- include "tailport.labels" . | nindent 8 }}
        app.kubernetes.io/component: operator
    spec:
      {{- include "tailport.pod" (dict "root" . "serviceAccount" "tailport" "args" (list "operator")) | nindent 6 }}
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 3
