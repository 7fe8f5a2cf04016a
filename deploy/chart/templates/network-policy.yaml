{{- if .Values.networkPolicy.enabled }}
{{- /* This policy restricts only who can reach the HTTP port. Backends, relays and peers can be anywhere, so egress stays open. */}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tailport
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tailport.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: tailport}
  policyTypes: [Ingress]
  ingress:
    # Requests from other replicas, and metrics.
    - ports: [{protocol: TCP, port: http}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: tailport}
        {{- range .Values.networkPolicy.metricsFrom }}
        - {{ toJson . }}
        {{- end }}
    # WireGuard, the public keys, and the ports on which proxies listen for pods.
    - ports:
        - {protocol: TCP, port: public}
        - {protocol: UDP}
        - {protocol: TCP, port: 11000, endPort: 28999}
{{- end }}
