# No image is published; docs/install.md shows how to build one.
image:
  repository: localhost/tailport # Where the nodes pull the image from.
  tag: "" # If empty, the chart's appVersion.
  digest: "" # As in sha256:0123…
  pullPolicy: IfNotPresent # As in a container.
imagePullSecrets: [] # As in a pod.

# The control server's URL. Leave it empty for Tailscale.
loginServer: ""
# The base URL of the control server's API, if it differs from loginServer.
apiURL: ""

# The name of the Secret with the credentials, in the release's namespace. The operator reloads it when it changes.
credentialsSecret: tailport-credentials
# If you set any of these, the chart creates the credentials Secret.
credentials:
  clientId: "" # The ID of an OAuth client or of a federated identity.
  clientSecret: "" # For OAuth, together with clientId.
  audience: "" # For workload identity federation, together with clientId.
  apiKey: "" # A Tailscale API token, or a Headscale API key.
  authKey: "" # One reusable auth key for all hosts. tailport then works without the API.
  user: "" # The Headscale user that new auth keys belong to. Headscale 0.27 requires it.
  caCert: "" # The control server's private CA, or its self-signed certificate, in PEM format.

# The tags for ProxyGroups that do not set spec.tags.
defaultTags: [tag:k8s]
# The ProxyClass for ProxyGroups that do not set spec.proxyClass.
defaultProxyClass: ""
# The name of the shared host, which gets the routes that do not name a host.
sharedHostname: cluster

# The main ConfigMap for TCP, as name or namespace/name. You edit it; Helm never changes or deletes it.
tcpServicesConfigMap: tcp-services
# The same for UDP.
udpServicesConfigMap: udp-services
# TCP routes that Helm manages. They count as lines of a main ConfigMap. For example: {db.5432: "data/postgres:5432"}
tcp: {}
# The same for UDP.
udp: {}

ingressClass:
  # The IngressClass that the chart creates. If empty, it creates none.
  name: tailport
  # Makes it the class of new Ingresses that name none.
  default: false
gatewayClass:
  # The GatewayClass that the chart creates if the cluster has Gateway API. If empty, it creates none.
  name: tailport
cluster:
  # The cluster's Service ranges, for Connectors. If empty, the operator asks the API server.
  serviceRanges: []
  # The cluster's pod ranges, if they are public and the nodes do not declare them. Exit nodes keep them closed.
  podRanges: []
  # The cluster's DNS domain, for Connectors. If empty, the operator reads its pod's resolv.conf.
  domain: ""
  # The name in the comments of this installation's Tailscale Services. If empty, one is made from the cluster's UID.
  id: ""
# Lets the operator read Secrets outside its namespace, for the certificates and passwords that routes name. See docs/security.md.
readTLSSecrets: true

# How long a host keeps its device after you remove the host, or after its identity Secret is lost. In an ephemeral group it is at most 10m.
deviceRetention: 72h
# Lets the operator delete an offline device that has the name and the tags of a host in a main ConfigMap.
reclaimNames: false
# How long that device must have been offline.
reclaimAfter: 1h

# If set, the operator reads the objects that routes come from only in these namespaces and in its own.
watchNamespaces: []

compat:
  # Also reads tunack's annotations, tunack.dahus.io/tcp-service-<port> and udp-service-<port>.
  tunack: false
  # A ConfigMap's line dials an ExternalName Service at its numeric targetPort, as ingress-nginx does.
  ingressNginx: false

# Copies the tcp-service-<port> and udp-service-<port> annotations into another ingress controller's ConfigMaps.
# Name each as namespace/name.
mirror:
  tcp: "" # The ConfigMap for TCP.
  udp: "" # The ConfigMap for UDP.
  # Creates those ConfigMaps if they are missing.
  create: false

# DNS records for CoreDNS, so that tailnet names resolve to egress Services.
dns:
  # The ConfigMap that the operator writes the records to, as name or namespace/name.
  configMap: tailport-hosts
  # A record affects the whole cluster, so only Services in these namespaces and in the release's namespace get one.
  trustedNamespaces: []

# Creates an egress Service and a DNS record for each node that the cluster can reach only over the tailnet.
edgeNodes:
  enabled: false # Turns that on.
  # The labels of those nodes, as key=value pairs separated by commas.
  selector: tailport.dev/edge=true
  # The egress ProxyGroup to use. Required if there are several.
  proxyGroup: ""

apiServerProxy:
  # Lets kube-apiserver ProxyGroups in auth mode impersonate anyone. This is equivalent to cluster admin.
  allowImpersonation: false

# Empty values are read from azure.json in the Secret, if it is there. The endpoints default to Azure's public cloud.
azure:
  nsg:
    # Creates a rule in a network security group for each selected hostNetwork pod.
    enabled: false
    # The labels of those pods, as key=value pairs separated by commas. Proxies with hostNetwork get these labels.
    podSelector: updateNSG=true
    # The sources that the rules allow: a list of CIDR ranges, or a single service tag, or *.
    sourcePrefixes: ["*"]
  subscriptionId: "" # The security group's subscription.
  resourceGroup: "" # Its resource group.
  securityGroupName: "" # Its name.
  # How to authenticate: auto, workloadIdentity, managedIdentity or clientSecret.
  auth: auto
  tenantId: "" # The identity's tenant.
  clientId: "" # Its client ID, or a managed identity's resource ID.
  # A Secret in the release's namespace, with the key client_secret, the key azure.json, or both.
  secret: ""
  resourceManagerEndpoint: "" # A sovereign cloud's API.
  authorityHost: "" # Its sign-in server.
  metadataEndpoint: "" # Where a managed identity gets tokens.

# The spec of the ProxyGroup `default`, which runs every host that does not name a group. Any ProxyGroup field works.
defaultGroup:
  # A label selector for the namespaces that can use the group. {} selects all.
  allowedNamespaces: {}

uninstall:
  # What `helm uninstall` does with the devices and their identity Secrets: `delete` or `retain`.
  devices: retain
  # How long to try to delete them. Those that remain after this time are retained.
  timeoutSeconds: 60

# podMonitor and alerts need the Prometheus Operator. Set `labels` to the labels that your Prometheus or Grafana selects.
monitoring:
  podMonitor: {enabled: false, labels: {}} # A PodMonitor for all pods.
  alerts: {enabled: false, labels: {}} # A PrometheusRule.
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}} # A Grafana dashboard.

# Creates a NetworkPolicy that lets only tailport's own pods and the peers in metricsFrom reach the HTTP port.
networkPolicy:
  enabled: false # Turns that on.
  # NetworkPolicy peers, such as {namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}.
  metricsFrom: []

# error, warn, info, debug or trace. With trace, the proxies also print Tailscale's own log.
logLevel: info
# text or json.
logFormat: text

operator:
  # With more than one, the chart adds a PodDisruptionBudget.
  replicas: 1
  # How often each controller reconciles all its objects, even if nothing has changed.
  resyncPeriod: 1m
  leaderElection:
    leaseDuration: 15s # How long the leader's Lease lasts.
    renewDeadline: 10s # How long a leader that cannot renew keeps writing.
    retryPeriod: 2s # The time between attempts.
  resources:
    requests: {cpu: 10m, memory: 32Mi} # For each pod.
    limits: {memory: 512Mi} # For each pod.
  # Extra environment variables, such as HTTPS_PROXY.
  env: []
  # As in a pod. These also apply to the chart's Jobs. For the proxies, use a ProxyClass.
  nodeSelector: {}
  tolerations: [] # As in a pod.
  affinity: {} # As in a pod.
  topologySpreadConstraints: [] # As in a pod.
  priorityClassName: "" # As in a pod.
  runtimeClassName: "" # As in a pod.
  dnsPolicy: "" # As in a pod.
  dnsConfig: {} # As in a pod.
  hostAliases: [] # As in a pod.
  volumes: [] # As in a pod.
  volumeMounts: [] # As in a container.
  podLabels: {} # Extra labels.
  podAnnotations: {} # Extra annotations.
  podSecurityContext: {} # Merged into settings that meet the `restricted` level.
  securityContext: {} # The same for the container.
  strategy: {} # As in a Deployment.
  deploymentAnnotations: {} # For the Deployment.
  serviceAccountAnnotations: {} # For the ServiceAccount.

proxy:
  # If a replica does not renew its Lease for this long, the other replicas take its hosts.
  leaseDuration: 8s
  # How long a host must be idle before it moves back to its preferred replica. After a rollout, hosts spread again after a tenth of it.
  rebalanceAfter: 5m
  # A TCP connection survives a network outage of this length. It is closed if one side does not answer for twice as long.
  keepalive: 2m
  # A UDP session ends after this long without traffic.
  udpIdleTimeout: 1m
  # The limit for one host's TCP connections and, separately, for its UDP sessions.
  maxConnectionsPerHost: 8192
  # The limit for TCP connections and UDP sessions together, for all hosts of a pod.
  maxConnections: 32768
  # Logs each connection when it ends: the client, the route, the duration and the byte counts.
  logConnections: false
  # Logs each HTTP request when it ends: the caller, the method, the path without its query, and the status.
  logRequests: false
  # Uploads the devices' logs to Tailscale. A tailnet with network flow logs requires this.
  uploadLogs: false
  # A proxy slows down when it is near its memory limit. docs/performance.md explains how much memory it needs.
  resources:
    requests: {cpu: 50m, memory: 128Mi} # For each pod.
    limits: {memory: 1Gi} # For each pod.
  # Extra environment variables, such as HTTPS_PROXY.
  env: []
