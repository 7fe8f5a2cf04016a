{{- $name := .Values.gatewayClass.name }}
{{- if and $name (.Capabilities.APIVersions.Has "gateway.networking.k8s.io/v1/GatewayClass") }}
apiVersion: gateway.networking.k8s.io/v1
kind: GatewayClass
metadata:
  name: {{ $name | quote }}
  labels: {{- include "tailport.labels" . | nindent 4 }}
spec:
  controllerName: tailport.dev/gateway
{{- end }}
