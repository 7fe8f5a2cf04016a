# Helm values that give each namespace the names under <namespace>.corp.example.
defaultGroup:
  domains: [corp.example]
  tls: {secretName: wildcard}
  tenants:
    - namespaceSelector: {}
      domains: ["*.$(namespace).corp.example"]
