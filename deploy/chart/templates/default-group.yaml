apiVersion: tailport.dev/v1alpha1
kind: ProxyGroup
metadata:
  name: default
  labels: {{- include "tailport.labels" . | nindent 4 }}
spec: {{- set (deepCopy .Values.defaultGroup) "type" "ingress" | toYaml | nindent 2 }}
