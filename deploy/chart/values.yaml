# No image is published. Build one (see docs/install.md), and name it here if you push it to a registry.
image:
  repository: localhost/tailport
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The control server's URL. Empty is Tailscale.
loginServer: ""
# The base of its API, where that differs.
apiURL: ""

# The Secret with the credentials, in the release's namespace. It is read again whenever it changes.
credentialsSecret: tailport-credentials
# If any of these is set, the chart makes that Secret.
credentials:
  clientId: ""
  clientSecret: "" # OAuth, with clientId
  audience: "" # workload identity federation, with clientId
  apiKey: "" # a Tailscale API token, or a Headscale API key
  authKey: "" # one reusable auth key, and no API
  user: "" # the Headscale user of new keys; 0.27 needs one
  caCert: "" # a private CA, in PEM

# The tags of groups that name none.
defaultTags: [tag:k8s]
# The ProxyClass of groups that name none.
defaultProxyClass: ""
# The host of routes that name none.
sharedHostname: cluster

# The main ConfigMaps, as name or namespace/name. They are yours: the chart never owns them.
tcpServicesConfigMap: tcp-services
udpServicesConfigMap: udp-services
# Routes of the same rank, kept by the chart. For example: {db.5432: "data/postgres:5432"}
tcp: {}
udp: {}

# How long a host keeps its device after you remove it, or after its identity Secret is lost.
deviceRetention: 10m
# Lets a host of the main ConfigMaps delete a device that has its name and tags, and has been offline for reclaimAfter.
reclaimNames: false
reclaimAfter: 1h

# If set, the operator sees Services and ConfigMaps only in these namespaces and its own.
watchNamespaces: []

compat:
  # Reads tunack.dahus.io/tcp-service-<port> and udp-service-<port> too.
  tunack: false

# ConfigMaps (namespace/name) in which the port annotations are also kept, for another ingress controller.
mirror:
  tcp: ""
  udp: ""
  # Creates them if they are missing.
  create: false

# Records for CoreDNS's hosts plugin, which send tailnet names to egress Services.
dns:
  # As name or namespace/name.
  configMap: tailport-hosts
  # A record redirects the whole cluster, so only Services here and in the release's namespace get one.
  trustedNamespaces: []

# Keeps an egress Service and a record for each node that the cluster can reach only over the tailnet.
edgeNodes:
  enabled: false
  # key=value, with commas between several.
  selector: tailport.dev/edge=true
  # Needed if there are several egress groups.
  proxyGroup: ""

apiServerProxy:
  # Grants API server groups in auth mode the right to impersonate anyone, which is that of a cluster admin.
  allowImpersonation: false

# What is left empty comes from azure.json in the Secret, if there is one, or else is the public cloud's.
azure:
  nsg:
    # Keeps a rule in a network security group for each selected pod on the host's network.
    enabled: false
    # key=value, with commas between several. Proxies on the host's network get these labels.
    podSelector: updateNSG=true
    # CIDR ranges, or else one service tag or *.
    sourcePrefixes: ["*"]
  subscriptionId: ""
  resourceGroup: ""
  securityGroupName: ""
  # auto, workloadIdentity, managedIdentity or clientSecret.
  auth: auto
  tenantId: ""
  clientId: ""
  # A Secret in the release's namespace, with client_secret, azure.json or both.
  secret: ""
  resourceManagerEndpoint: ""
  authorityHost: ""
  metadataEndpoint: ""

# The spec of the ProxyGroup `default`, which carries every host that names no other. It takes any field of a group.
defaultGroup:
  allowedNamespaces: {}

uninstall:
  # `delete` or `retain` the devices and their identity Secrets.
  devices: delete
  # How long to try to delete them. What is left then is retained.
  timeoutSeconds: 60

# The first two need the Prometheus Operator. Give each the labels that your Prometheus or Grafana selects by.
monitoring:
  podMonitor: {enabled: false, labels: {}}
  alerts: {enabled: false, labels: {}}
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}

# Lets only tailport's own pods, and those in metricsFrom, reach the HTTP port.
networkPolicy:
  enabled: false
  # NetworkPolicy peers, such as {namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}.
  metricsFrom: []

# error, warn, info, debug, or trace, which adds Tailscale's own log.
logLevel: info
# text or json.
logFormat: text

operator:
  replicas: 1
  # The longest time between two passes of a loop.
  resyncPeriod: 1m
  leaderElection:
    leaseDuration: 15s
    renewDeadline: 10s
    retryPeriod: 2s
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 512Mi}
  # More variables, such as HTTPS_PROXY.
  env: []
  nodeSelector: {}
  tolerations: []

proxy:
  # How long the other replicas wait for a silent one before they take its hosts.
  leaseDuration: 8s
  # How long a host must be idle before it goes back to its preferred replica.
  rebalanceAfter: 5m
  # The silence after which a client or backend is probed. A dead one is dropped after twice this.
  keepalive: 2m
  udpIdleTimeout: 1m
  # For TCP and for UDP, each.
  maxConnectionsPerHost: 8192
  maxConnections: 32768
  # Logs each connection when it ends: who, to what, for how long and how many bytes.
  logConnections: false
  # Uploads the devices' logs to Tailscale. A tailnet with network flow logs demands it.
  uploadLogs: false
  # Near its memory limit a proxy slows down. docs/performance.md has a sizing rule.
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 1Gi}
  # More variables, such as HTTPS_PROXY.
  env: []
