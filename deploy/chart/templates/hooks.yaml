{{- define "tailport.hook" }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: tailport-{{ first .args }}
  namespace: {{ .root.Release.Namespace | quote }}
  labels: {{- include "tailport.labels" .root | nindent 4 }}
  annotations: {{- toYaml .annotations | nindent 4 }}
spec:
  activeDeadlineSeconds: {{ .deadline }}
  backoffLimit: 2
  template:
    metadata: {{- include "tailport.podMetadata" (dict "root" .root "component" (first .args)) | nindent 6 }}
    spec:
      restartPolicy: Never
      {{- include "tailport.pod" . | nindent 6 }}
{{- end }}

{{- $tidy := dict "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}

{{- /* Helm deletes the operator before the ProxyGroups, so this Job cleans up instead. It does nothing if another tool applies it. */}}
{{- $timeout := int .Values.uninstall.timeoutSeconds }}
{{- include "tailport.hook" (dict
  "root" . "serviceAccount" "tailport" "deadline" (add $timeout 120)
  "args" (list "uninstall" (print "--devices=" .Values.uninstall.devices) (printf "--timeout=%ds" $timeout) (print "--helm-release=" .Release.Name))
  "annotations" (merge (dict "helm.sh/hook" "pre-delete") $tidy)
) }}

{{- /* Helm never upgrades CRDs, so this Job does. Its permissions are deleted when it has succeeded. */}}
{{- $first := merge (dict "helm.sh/hook" "pre-upgrade" "helm.sh/hook-weight" "-1") $tidy }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tailport.crds
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tailport.labels" . | nindent 4 }}
  annotations: {{- toYaml $first | nindent 4 }}
{{- include "tailport.grant" (dict
  "root" . "name" "tailport.crds" "serviceAccount" "tailport.crds" "annotations" $first
  "rules" "- {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], resourceNames: [connectors.tailport.dev, peerrelays.tailport.dev, proxyclasses.tailport.dev, proxygroups.tailport.dev, tailnethosts.tailport.dev], verbs: [create, patch]}"
) }}
{{- include "tailport.hook" (dict
  "root" . "serviceAccount" "tailport.crds" "deadline" 240 "args" (list "crds" "--apply")
  "annotations" (merge (dict "helm.sh/hook" "pre-upgrade") $tidy)
) }}
