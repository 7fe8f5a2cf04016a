apiVersion: v1
kind: ServiceAccount
metadata:
  name: tailport
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tailport.labels" . | nindent 4 }}
  {{- with .Values.operator.serviceAccountAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tailport
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tailport.labels" . | nindent 4 }}
  {{- with .Values.operator.deploymentAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  replicas: {{ .Values.operator.replicas }}
  {{- with .Values.operator.strategy }}
  strategy: {{ toJson . }}
  {{- end }}
  selector:
    matchLabels:
      app.kubernetes.io/name: tailport
      app.kubernetes.io/component: operator
  template:
    metadata: {{- include "tailport.podMetadata" (dict "root" . "component" "operator") | nindent 6 }}
    spec:
      {{- include "tailport.pod" (dict "root" . "serviceAccount" "tailport" "args" (list "operator")) | nindent 6 }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: public, containerPort: 8081}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 3
{{- if gt (int .Values.operator.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tailport
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tailport.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: tailport
      app.kubernetes.io/component: operator
{{- end }}
