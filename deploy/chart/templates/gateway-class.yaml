{{- $name := .Values.gatewayClass.name }}
{{- if and $name (.Capabilities.APIVersions.Has "gateway.networking.k8s.io/v1/GatewayClass") }}
apiVersion: gateway.networking.k8s.io/v1
kind: GatewayClass
metadata:
  name: {{ $name | quote }}
  {{- /* As a hook it is no part of the release, which Helm could not upgrade once Gateway API's CRDs are removed. */}}
  annotations: {helm.sh/hook: "post-install,post-upgrade,post-rollback"}
  labels: {{- include "tailport.labels" . | nindent 4 }}
spec:
  controllerName: tailport.dev/gateway
{{- end }}
