# Installs tailport with Flux, from a GitRepository called tailport that points at a copy of this repository.
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata: {name: tailport, namespace: flux-system}
spec:
  interval: 10m
  releaseName: tailport
  targetNamespace: tailport
  # The uninstall Job looks for Helm's record of the release in its own namespace.
  storageNamespace: tailport
  chart:
    spec:
      chart: deploy/chart
      # Otherwise Flux upgrades only when the chart's version changes.
      reconcileStrategy: Revision
      sourceRef: {kind: GitRepository, name: tailport}
  install: {createNamespace: true}
  upgrade: {remediation: {remediateLastFailure: true}}
  values:
    image: {repository: registry.example/tailport}
