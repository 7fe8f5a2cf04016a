{{- define "tailport.monitoringMetadata" }}
metadata:
  name: {{ .name }}
  namespace: {{ .root.Release.Namespace | quote }}
  labels: {{- merge (include "tailport.labels" .root | fromYaml) .labels | toYaml | nindent 4 }}
{{- end }}

{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{- include "tailport.monitoringMetadata" (dict "root" $ "name" "tailport" "labels" .labels) }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tailport}
  podMetricsEndpoints:
    - port: http
{{- end }}
{{- end }}

{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{- include "tailport.monitoringMetadata" (dict "root" $ "name" "tailport" "labels" .labels) }}
spec: {{- $.Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
{{- include "tailport.monitoringMetadata" (dict "root" $ "name" "tailport-dashboard" "labels" .labels) }}
data:
  tailport.json: |- {{- $.Files.Get "monitoring/dashboard.json" | nindent 4 }}
{{- end }}
{{- end }}
