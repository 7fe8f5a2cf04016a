# Generated from src/crd by `tailport crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: tailnethosts.tailport.dev
spec:
  group: tailport.dev
  names:
    categories:
    - tailport
    kind: TailnetHost
    plural: tailnethosts
    shortNames:
    - th
    singular: tailnethost
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.proxy.dnsName
      name: DNS name
      type: string
    - jsonPath: .status.proxy.addresses[0]
      name: Address
      type: string
    - jsonPath: .status.ports
      name: Ports
      type: string
    - jsonPath: .status.proxy.holder.replica
      name: Replica
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A name on a tailnet, and its routes. The operator makes these from ConfigMaps,
          Services, Ingresses, Gateways and Connectors.
        properties:
          spec:
            description: |-
              Only the operator writes the spec. A proxy can write any part of the status, so every field that limits or
              authorises the operator's actions is in the spec.
            properties:
              approvedRoutes:
                description: The routes that the operator has approved. It withdraws no other approval.
                items:
                  type: string
                type: array
              certificates:
                description: >-
                  The TLS Secrets of the routes and of the group. Their keys are in copies that
                  only the group's pods can read.
                items:
                  properties:
                    covers:
                      description: Those of the routes' names that it is served for.
                      items:
                        type: string
                      type: array
                    digest:
                      description: Identifies the certificate to serve. It is absent if there is none.
                      nullable: true
                      type: string
                    namespace:
                      type: string
                    ofGroup:
                      description: Whether this is the group's certificate.
                      type: boolean
                    problem:
                      nullable: true
                      type: string
                    secretName:
                      type: string
                  required:
                  - namespace
                  - secretName
                  type: object
                type: array
              controlServer:
                description: Set if the host is not on the installation's tailnet.
                nullable: true
                properties:
                  apiURL:
                    description: The base URL of the control server's API, if it differs from loginServer.
                    pattern: ^(https?://[^\s@]+)?$
                    type: string
                  credentialsSecret:
                    description: The Secret with the credentials, in the operator's namespace.
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                  loginServer:
                    description: The control server's URL. The default is Tailscale's.
                    pattern: ^(https?://[^\s@]+)?$
                    type: string
                required:
                - credentialsSecret
                type: object
              deviceID:
                description: The device that has the host's machine key.
                nullable: true
                type: string
              dnsNames:
                description: The host's names under those domains.
                items:
                  properties:
                    except:
                      description: The names under a wildcard that belong to other namespaces.
                      items:
                        type: string
                      type: array
                    implied:
                      description: Set if the host has the name only because it is called like that.
                      type: boolean
                    name:
                      description: A * at its start stands for one or more labels.
                      type: string
                    namespace:
                      description: The namespace that the name belongs to.
                      type: string
                    releasedAt:
                      description: >-
                        When the name lost its last route. It stays with its namespace until
                        deviceRetention has passed.
                      format: date-time
                      nullable: true
                      type: string
                  required:
                  - name
                  - namespace
                  type: object
                type: array
              domain:
                description: >-
                  For an egress host or one that pods can use, the tailnet's MagicDNS domain.
                  Only names in it get a record in the cluster's DNS.
                nullable: true
                type: string
              domains:
                description: The valid domains of the host's group.
                items:
                  type: string
                type: array
              egress:
                description: Set for the host of an egress replica, or of an egress Service.
                nullable: true
                properties:
                  replica:
                    description: >-
                      The only replica that may run the host. It is empty for the host of a Service,
                      which any replica may run.
                    type: string
                  routes:
                    items:
                      description: One port of an egress Service.
                      properties:
                        allowFrom:
                          description: |-
                            The namespaces whose pods may connect, besides the Service's own. A * stands for any caller. If the list is
                            empty, a Service in the operator's namespace takes any caller, unless it has a device or the target *.
                          items:
                            type: string
                          type: array
                        device:
                          description: Set if the Service has a device of its own.
                          nullable: true
                          properties:
                            exitNode:
                              description: The device through which it reaches other addresses.
                              nullable: true
                              type: string
                            hostname:
                              description: The name of its host.
                              type: string
                            tags:
                              description: The device's tags.
                              items:
                                type: string
                              type: array
                          required:
                          - hostname
                          - tags
                          type: object
                        listenPort:
                          description: The port on which the replicas listen for this route.
                          format: int32
                          maximum: 65535.0
                          minimum: 0.0
                          type: integer
                        protocol:
                          description: TCP or UDP.
                          enum:
                          - TCP
                          - UDP
                          type: string
                        releasedAt:
                          description: >-
                            When the route was removed. Its listenPort is not reused for a while, because
                            endpoints may still point to it.
                          format: date-time
                          nullable: true
                          type: string
                        service:
                          description: The Service, as namespace/name.
                          type: string
                        servicePort:
                          description: The Service's port.
                          format: int32
                          maximum: 65535.0
                          minimum: 0.0
                          type: integer
                        target:
                          description: >-
                            A name or an address on the tailnet. With *, the caller names its destination
                            by SOCKS5 or HTTP.
                          type: string
                        targetIsService:
                          description: Whether the target must be a Tailscale Service.
                          type: boolean
                        targetPort:
                          description: The target's port.
                          format: int32
                          maximum: 65535.0
                          minimum: 0.0
                          type: integer
                      required:
                      - listenPort
                      - protocol
                      - service
                      - servicePort
                      - target
                      - targetPort
                      type: object
                    type: array
                required:
                - replica
                type: object
              evicted:
                description: >-
                  Set if an unclaimed host is deleted now, because its group has too many in
                  retention.
                type: boolean
              formerNames:
                additionalProperties:
                  description: >-
                    Time is a wrapper around time.Time which supports correct marshaling to YAML
                    and JSON.  Wrappers are provided for many of the factory methods that the time
                    package offers.
                  format: date-time
                  type: string
                description: >-
                  The TailnetHosts whose device this host took over, and when. Their names stay
                  with its namespace for the retention.
                type: object
              formerSources:
                description: The objects whose routes an unclaimed host had.
                items:
                  type: string
                type: array
              group:
                description: The ProxyGroup that runs the host.
                type: string
              guards:
                description: "The restricted paths that the routes do not have themselves: those of refused rules, and those on other hosts."
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              handedOver:
                description: |-
                  Whether a main ConfigMap has handed the host over to its owner. The owner may then use an identity of another
                  namespace.
                type: boolean
              hostname:
                description: The name that the host asks the tailnet for.
                type: string
              identityMissingSince:
                description: >-
                  When the identity Secret was found missing or damaged. A proxy that still runs
                  the identity writes it back.
                format: date-time
                nullable: true
                type: string
              keptBecause:
                description: >-
                  Why an unclaimed host does not count as removed. While this is set,
                  deviceRetention does not run.
                nullable: true
                type: string
              key:
                description: >-
                  The host's latest auth key. The key itself is in the identity Secret until it
                  is used.
                nullable: true
                properties:
                  credentials:
                    description: |-
                      A digest of the credentials that created the key or last saw the device. Other credentials may be for another
                      tailnet.
                    nullable: true
                    type: string
                  expiresAt:
                    description: >-
                      Time is a wrapper around time.Time which supports correct marshaling to YAML
                      and JSON.  Wrappers are provided for many of the factory methods that the time
                      package offers.
                    format: date-time
                    nullable: true
                    type: string
                  generation:
                    description: Rises with each new key, so that a report about an old key can be recognised.
                    format: int32
                    minimum: 0.0
                    type: integer
                  id:
                    nullable: true
                    type: string
                  issuedAt:
                    description: >-
                      Time is a wrapper around time.Time which supports correct marshaling to YAML
                      and JSON.  Wrappers are provided for many of the factory methods that the time
                      package offers.
                    format: date-time
                    nullable: true
                    type: string
                  limiterFullAt:
                    description: |-
                      When the group's key rate limiter is full again, as of this host's last new key. A restarted operator resumes
                      from this time.
                    format: date-time
                    nullable: true
                    type: string
                  machineKey:
                    description: The public machine key. Only a device with this key belongs to the host.
                    type: string
                required:
                - generation
                - machineKey
                type: object
              logOut:
                description: Asks the proxy to log the device out, because there is no API to delete it with.
                type: boolean
              main:
                default: false
                description: Whether a main ConfigMap claims the host.
                type: boolean
              owner:
                description: The namespace that the host belongs to.
                type: string
              relay:
                description: Set for a host of a PeerRelay.
                nullable: true
                properties:
                  endpoints:
                    description: Those that the PeerRelay lists.
                    items:
                      type: string
                    type: array
                  name:
                    description: The PeerRelay's name.
                    type: string
                  replica:
                    format: int32
                    maximum: 255.0
                    minimum: 0.0
                    type: integer
                  service:
                    nullable: true
                    properties:
                      annotations:
                        additionalProperties:
                          type: string
                        description: They replace the default annotations of the same names.
                        type: object
                      port:
                        description: The load balancer's UDP port. The default is 41641.
                        format: int32
                        maximum: 65535.0
                        minimum: 1.0
                        nullable: true
                        type: integer
                    type: object
                required:
                - name
                - replica
                type: object
              renamed:
                description: Set once another host has taken over the device.
                type: boolean
              renamedFrom:
                description: The TailnetHost whose device this host takes over.
                nullable: true
                type: string
              replacedDevices:
                description: >-
                  Devices that a restored identity has replaced. Each is deleted when
                  deviceRetention has passed.
                items:
                  properties:
                    id:
                      type: string
                    machineKey:
                      type: string
                    since:
                      description: >-
                        Time is a wrapper around time.Time which supports correct marshaling to YAML
                        and JSON.  Wrappers are provided for many of the factory methods that the time
                        package offers.
                      format: date-time
                      type: string
                  required:
                  - id
                  - machineKey
                  - since
                  type: object
                type: array
              replica:
                description: Set for the device on which this replica serves its group's Tailscale Services.
                nullable: true
                type: string
              republish:
                description: >-
                  Set if the host is deleted without retention, so that its name can change
                  between a device and a Service.
                type: boolean
              router:
                description: Set for the host of a Connector.
                nullable: true
                properties:
                  allow:
                    description: Who may use the routes. If it is not set, the tailnet's policy alone decides.
                    items:
                      type: string
                    nullable: true
                    type: array
                  appConnector:
                    type: boolean
                  approve:
                    default: false
                    description: Whether the operator approves the routes.
                    type: boolean
                  closed:
                    additionalProperties:
                      items:
                        type: string
                      type: array
                    description: The ranges that are not routed to, by port. A * stands for all ports.
                    type: object
                  clusterRanges:
                    description: >-
                      The public addresses of the cluster's nodes and pods, which the exit node does
                      not open.
                    items:
                      type: string
                    type: array
                  connector:
                    type: string
                  dns:
                    description: The entry that the tailnet's split DNS should have.
                    nullable: true
                    properties:
                      domain:
                        type: string
                      nameserver:
                        type: string
                    required:
                    - domain
                    - nameserver
                    type: object
                  exitNode:
                    default: false
                    type: boolean
                  routes:
                    items:
                      type: string
                    type: array
                  serviceRanges:
                    description: The cluster's Service ranges, which the exit node does not open.
                    items:
                      type: string
                    type: array
                required:
                - connector
                type: object
              routes:
                items:
                  properties:
                    addresses:
                      description: Only in format 1.
                      items:
                        type: string
                      type: array
                    allowedClients:
                      description: Only in format 1.
                      items:
                        type: string
                      type: array
                    apiServer:
                      description: Only in format 1.
                      enum:
                      - auth
                      - noauth
                      - null
                      nullable: true
                      type: string
                    backend:
                      description: The Service and its port.
                      type: string
                    endPort:
                      description: The last port of a range.
                      format: int32
                      maximum: 65535.0
                      minimum: 0.0
                      nullable: true
                      type: integer
                    externalName:
                      description: Only in format 1.
                      nullable: true
                      type: string
                    format:
                      description: >-
                        The format of the route's spec. A proxy that does not read it keeps the port
                        closed. Format 1 has no number.
                      format: int32
                      minimum: 0.0
                      nullable: true
                      type: integer
                    guarded:
                      description: Only in format 1.
                      nullable: true
                      properties:
                        addresses:
                          description: Only in format 1.
                          items:
                            type: string
                          type: array
                        allow:
                          items:
                            type: string
                          nullable: true
                          type: array
                        externalName:
                          description: Only in format 1.
                          nullable: true
                          type: string
                        funnel:
                          type: boolean
                        gateway:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        http:
                          nullable: true
                          properties:
                            appCapabilities:
                              items:
                                type: string
                              type: array
                            appProtocol:
                              description: How an HTTP route talks to its backend.
                              enum:
                              - http
                              - h2c
                              - https
                              type: string
                            exactPath:
                              nullable: true
                              type: string
                            host:
                              nullable: true
                              type: string
                            pathPrefix:
                              nullable: true
                              type: string
                            redirect:
                              type: boolean
                          required:
                          - appProtocol
                          type: object
                        tls:
                          nullable: true
                          properties:
                            names:
                              items:
                                type: string
                              type: array
                            optional:
                              type: boolean
                            secrets:
                              items:
                                type: string
                              type: array
                          type: object
                      type: object
                    port:
                      format: int32
                      maximum: 65535.0
                      minimum: 0.0
                      type: integer
                    problem:
                      description: Why the route has no endpoints, or differs from what its source asks for.
                      nullable: true
                      type: string
                    protocol:
                      enum:
                      - TCP
                      - UDP
                      type: string
                    proxyProtocol:
                      description: Only in format 1.
                      enum:
                      - v1
                      - v2
                      - null
                      nullable: true
                      type: string
                    source:
                      description: The object that asks for the route.
                      type: string
                    spec:
                      description: The route's access rules, listeners, rules and backends.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - backend
                  - port
                  - protocol
                  - source
                  type: object
                type: array
              secrets:
                description: >-
                  The Secrets with the passwords and CAs that the routes check callers against.
                  They have copies too.
                items:
                  properties:
                    kind:
                      enum:
                      - passwordFile
                      - passwordMap
                      - authorities
                      type: string
                    namespace:
                      type: string
                    problem:
                      nullable: true
                      type: string
                    secretName:
                      type: string
                    version:
                      description: >-
                        Identifies the copy to use. If it is absent, the routes that need the Secret
                        admit nobody.
                      nullable: true
                      type: string
                  required:
                  - kind
                  - namespace
                  - secretName
                  type: object
                type: array
              seenApprovals:
                description: >-
                  What the operator last saw of a device's approved routes. A route that then
                  lost its approval was revoked.
                nullable: true
                properties:
                  approved:
                    items:
                      type: string
                    type: array
                  machineKey:
                    default: ""
                    description: The device that had the approvals.
                    type: string
                  revoked:
                    description: The operator never approves these.
                    items:
                      type: string
                    type: array
                type: object
              service:
                description: Set for a host that is a Tailscale Service, and has no device.
                nullable: true
                properties:
                  addresses:
                    description: >-
                      Set while this installation owns the Service. Only then do the replicas
                      advertise it.
                    items:
                      type: string
                    type: array
                  approvedDevices:
                    description: >-
                      The replicas' devices that have been approved for it. The operator approves
                      none of them again.
                    items:
                      type: string
                    type: array
                  shared:
                    default: false
                    description: Whether other installations may serve it too.
                    type: boolean
                type: object
              splitDNS:
                description: |-
                  The entry that the operator has added to the tailnet's split DNS. It removes no other entry. The domain *
                  stands for all entries with this name server.
                nullable: true
                properties:
                  domain:
                    type: string
                  nameserver:
                    type: string
                required:
                - domain
                - nameserver
                type: object
              staticEndpoints:
                description: Addresses and ports that the host advertises to its peers.
                items:
                  type: string
                type: array
              tags:
                items:
                  type: string
                type: array
              unclaimedSince:
                description: >-
                  When the host lost its last claim. The host is deleted when deviceRetention has
                  passed.
                format: date-time
                nullable: true
                type: string
              wireguardPort:
                format: int32
                maximum: 65535.0
                minimum: 0.0
                nullable: true
                type: integer
            required:
            - group
            - hostname
            - owner
            - tags
            type: object
          status:
            nullable: true
            properties:
              conditions:
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              observedGeneration:
                format: int64
                nullable: true
                type: integer
              ports:
                description: A summary of the routes' ports.
                type: string
              proxy:
                description: The proxy's report about the host.
                nullable: true
                properties:
                  addresses:
                    items:
                      type: string
                    type: array
                  certificateProblem:
                    description: Why an API server host has no certificate.
                    nullable: true
                    type: string
                  deviceID:
                    nullable: true
                    type: string
                  dialFailures:
                    description: The routes whose last dial failed, sorted by port.
                    items:
                      properties:
                        error:
                          type: string
                        port:
                          format: int32
                          maximum: 65535.0
                          minimum: 0.0
                          type: integer
                        protocol:
                          enum:
                          - TCP
                          - UDP
                          type: string
                        rule:
                          description: The backend that fails.
                          nullable: true
                          type: string
                      required:
                      - error
                      - port
                      - protocol
                      type: object
                    type: array
                  dnsName:
                    description: The DNS name that the control server assigned.
                    nullable: true
                    type: string
                  egress:
                    description: The state of each egress route.
                    items:
                      properties:
                        dnsName:
                          description: The full DNS name of the target's device.
                          nullable: true
                          type: string
                        listenPort:
                          format: int32
                          maximum: 65535.0
                          minimum: 0.0
                          type: integer
                        problem:
                          nullable: true
                          type: string
                      required:
                      - listenPort
                      type: object
                    type: array
                  fullBuffer:
                    description: >-
                      Set if the node has dropped WireGuard's datagrams in the last 10 minutes,
                      because their socket's buffer was full.
                    nullable: true
                    properties:
                      limitBytes:
                        description: The largest receive buffer that the node allows.
                        format: int32
                        minimum: 0.0
                        type: integer
                      node:
                        type: string
                    required:
                    - limitBytes
                    - node
                    type: object
                  holder:
                    description: The replica that runs the host.
                    nullable: true
                    properties:
                      group:
                        type: string
                      id:
                        description: >-
                          The pod's UID, a slash, and a nonce that changes each time the replica joins
                          the group.
                        type: string
                      replica:
                        type: string
                    required:
                    - group
                    - id
                    - replica
                    type: object
                  identityProblem:
                    description: Why the proxy cannot write the device's latest state to the identity Secret.
                    nullable: true
                    type: string
                  inCluster:
                    description: Where the replica listens for pods.
                    items:
                      properties:
                        listenPort:
                          description: The port of the replica's pod.
                          format: int32
                          maximum: 65535.0
                          minimum: 0.0
                          type: integer
                        port:
                          format: int32
                          maximum: 65535.0
                          minimum: 0.0
                          type: integer
                      required:
                      - listenPort
                      - port
                      type: object
                    type: array
                  keyGeneration:
                    description: The generation of the key that the login field refers to.
                    format: int32
                    minimum: 0.0
                    nullable: true
                    type: integer
                  login:
                    enum:
                    - Stopped
                    - NeedsKey
                    - Starting
                    - Running
                    - Refused
                    - NeedsApproval
                    - NeedsSignature
                    - LoggedOut
                    - Failed
                    type: string
                  memoryShortage:
                    description: Set while the host cannot start because its pod is at its memory limit.
                    nullable: true
                    properties:
                      hostBytes:
                        description: An estimate of the memory that one host needs with this many peers.
                        format: int32
                        minimum: 0.0
                        type: integer
                      limitBytes:
                        description: The pod's memory limit.
                        format: int32
                        minimum: 0.0
                        type: integer
                      peers:
                        description: How many peers the pod's hosts see.
                        format: int32
                        minimum: 0.0
                        type: integer
                    required:
                    - hostBytes
                    - limitBytes
                    - peers
                    type: object
                  message:
                    nullable: true
                    type: string
                  noRelay:
                    description: Set while the device cannot connect to its relay.
                    type: boolean
                  observedGeneration:
                    description: The generation of the spec whose routes the proxy has loaded.
                    format: int64
                    nullable: true
                    type: integer
                  peers:
                    description: >-
                      The peers that this host recently had traffic with. It is updated at most every
                      30 s.
                    nullable: true
                    properties:
                      direct:
                        format: int32
                        minimum: 0.0
                        type: integer
                      relayed:
                        format: int32
                        minimum: 0.0
                        type: integer
                    required:
                    - direct
                    - relayed
                    type: object
                  recentPeers:
                    description: >-
                      The addresses of the most recent peers. After a move the host contacts them, so
                      that they find it sooner.
                    items:
                      type: string
                    type: array
                  relay:
                    nullable: true
                    properties:
                      endpoints:
                        default: []
                        description: With the load balancer's name resolved.
                        items:
                          type: string
                        type: array
                      listening:
                        default: false
                        type: boolean
                    type: object
                  router:
                    description: Set for the host of a Connector, once it has advertised its routes.
                    nullable: true
                    properties:
                      advertised:
                        default: []
                        items:
                          type: string
                        type: array
                      approved:
                        default: []
                        description: The routes for which the control server sends clients to this device.
                        items:
                          type: string
                        type: array
                      hasDns:
                        default: false
                        description: Whether the tailnet's split DNS has the entry that the spec asks for.
                        type: boolean
                      learning:
                        description: >-
                          What an app connector has learnt. The routes themselves are in its identity
                          Secret.
                        nullable: true
                        properties:
                          domains:
                            default: 0
                            description: How many domains the tailnet's policy gives to the device.
                            format: int32
                            minimum: 0.0
                            type: integer
                          refused:
                            description: The last route that it refused to learn.
                            nullable: true
                            type: string
                          routes:
                            default: 0
                            format: int32
                            minimum: 0.0
                            type: integer
                          waiting:
                            default: 0
                            description: How many of the routes clients do not get.
                            format: int32
                            minimum: 0.0
                            type: integer
                        type: object
                    type: object
                  services:
                    additionalProperties:
                      description: One replica's report about one Tailscale Service.
                      properties:
                        approved:
                          default: false
                          description: Whether the control server lets the replica serve it.
                          type: boolean
                        dialFailures:
                          items:
                            properties:
                              error:
                                type: string
                              port:
                                format: int32
                                maximum: 65535.0
                                minimum: 0.0
                                type: integer
                              protocol:
                                enum:
                                - TCP
                                - UDP
                                type: string
                              rule:
                                description: The backend that fails.
                                nullable: true
                                type: string
                            required:
                            - error
                            - port
                            - protocol
                            type: object
                          type: array
                        generation:
                          default: 0
                          description: The generation of the spec whose routes the replica has loaded.
                          format: int64
                          type: integer
                        inCluster:
                          items:
                            properties:
                              listenPort:
                                description: The port of the replica's pod.
                                format: int32
                                maximum: 65535.0
                                minimum: 0.0
                                type: integer
                              port:
                                format: int32
                                maximum: 65535.0
                                minimum: 0.0
                                type: integer
                            required:
                            - listenPort
                            - port
                            type: object
                          type: array
                        tls:
                          nullable: true
                          properties:
                            funnelProblem:
                              description: Why the tailnet does not let the host use Funnel.
                              nullable: true
                              type: string
                            ports:
                              description: The ports that have a certificate.
                              items:
                                format: int32
                                maximum: 65535.0
                                minimum: 0.0
                                type: integer
                              type: array
                            problem:
                              description: Why the host has no certificate from the tailnet.
                              nullable: true
                              type: string
                            rateLimitedUntil:
                              description: >-
                                When the certificate authority's rate limit ends. No replica orders a
                                certificate before then.
                              format: date-time
                              nullable: true
                              type: string
                            renewalProblem:
                              description: Why the tailnet's certificate, which is still valid, has not been renewed.
                              nullable: true
                              type: string
                          type: object
                        unreachable:
                          additionalProperties:
                            enum:
                            - Policy
                            - AllowList
                            type: string
                          type: object
                      type: object
                    description: >-
                      The Tailscale Services that a replica's device advertises, by the name of their
                      TailnetHost.
                    type: object
                  staticEndpoints:
                    items:
                      type: string
                    type: array
                  tags:
                    description: The tags that the device of an egress Service has now.
                    items:
                      type: string
                    type: array
                  tls:
                    description: The host's certificates, and its use of Funnel.
                    nullable: true
                    properties:
                      funnelProblem:
                        description: Why the tailnet does not let the host use Funnel.
                        nullable: true
                        type: string
                      ports:
                        description: The ports that have a certificate.
                        items:
                          format: int32
                          maximum: 65535.0
                          minimum: 0.0
                          type: integer
                        type: array
                      problem:
                        description: Why the host has no certificate from the tailnet.
                        nullable: true
                        type: string
                      rateLimitedUntil:
                        description: >-
                          When the certificate authority's rate limit ends. No replica orders a
                          certificate before then.
                        format: date-time
                        nullable: true
                        type: string
                      renewalProblem:
                        description: Why the tailnet's certificate, which is still valid, has not been renewed.
                        nullable: true
                        type: string
                    type: object
                  unreachable:
                    additionalProperties:
                      enum:
                      - Policy
                      - AllowList
                      type: string
                    description: The first routes that no peer may reach, each with what refuses the peers.
                    type: object
                  wireguardPort:
                    description: The UDP port that the proxy has bound.
                    format: int32
                    maximum: 65535.0
                    minimum: 0.0
                    nullable: true
                    type: integer
                required:
                - login
                type: object
            type: object
        required:
        - spec
        title: TailnetHost
        type: object
    served: true
    storage: true
    subresources:
      status: {}
