# Generated from src/crd by `tailport crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: proxygroups.tailport.dev
spec:
  group: tailport.dev
  names:
    categories:
    - tailport
    kind: ProxyGroup
    plural: proxygroups
    singular: proxygroup
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.type
      name: Type
      type: string
    - jsonPath: .spec.replicas
      name: Replicas
      type: integer
    - jsonPath: .status.hosts
      name: Hosts
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.url
      name: URL
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A pool of proxy pods that runs tailnet hosts.
        properties:
          spec:
            description: A pool of proxy pods that runs tailnet hosts.
            properties:
              allowExternalBackends:
                default: false
                description: |-
                  Whether the allowed namespaces may expose Services that can point anywhere: ExternalNames, and those with no
                  selector or with a hand-written EndpointSlice.
                type: boolean
              allowFunnel:
                description: >-
                  Whether the allowed namespaces may open routes to the internet with Funnel. The
                  default is false.
                nullable: true
                type: boolean
              allowedNamespaces:
                description: >-
                  The namespaces that may use the group, besides the operator's. An empty
                  selector matches all namespaces.
                nullable: true
                properties:
                  matchExpressions:
                    description: >-
                      matchExpressions is a list of label selector requirements. The requirements are
                      ANDed.
                    items:
                      description: >-
                        A label selector requirement is a selector that contains values, a key, and an
                        operator that relates the key and values.
                      properties:
                        key:
                          description: key is the label key that the selector applies to.
                          type: string
                        operator:
                          description: >-
                            operator represents a key's relationship to a set of values. Valid operators
                            are In, NotIn, Exists and DoesNotExist.
                          type: string
                        values:
                          description: >-
                            values is an array of string values. If the operator is In or NotIn, the values
                            array must be non-empty. If the operator is Exists or DoesNotExist, the values
                            array must be empty. This array is replaced during a strategic merge patch.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: >-
                      matchLabels is a map of {key,value} pairs. A single {key,value} in the
                      matchLabels map is equivalent to an element of matchExpressions, whose key field is
                      "key", the operator is "In", and the values array contains only "value". The
                      requirements are ANDed.
                    type: object
                type: object
              allowedTags:
                description: The tags that the allowed namespaces may ask for, besides the group's own tags.
                items:
                  pattern: ^tag:[a-zA-Z][a-zA-Z0-9-]*$
                  type: string
                type: array
              controlServer:
                description: Puts the group on a different tailnet from the rest of the installation.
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
                x-kubernetes-validations:
                - message: controlServer cannot change; make a new group
                  rule: self == oldSelf
              domains:
                description: >-
                  Your own domains. A name under one of them gets a DNS record on the tailnet,
                  and the group's certificate.
                items:
                  maxLength: 300
                  type: string
                maxItems: 20
                type: array
              drainSeconds:
                default: 20
                description: How long a terminating pod keeps serving hosts that have open connections.
                format: int32
                maximum: 86400.0
                minimum: 0.0
                type: integer
              ephemeral:
                default: false
                description: >-
                  Whether the control server may delete devices that stay offline. A change
                  applies only to new devices.
                type: boolean
              hostnamePrefix:
                description: >-
                  Where each replica is a device, its name is this and its ordinal. The default
                  is the group's name.
                maxLength: 62
                nullable: true
                pattern: ^[a-z0-9][a-z0-9-]*$
                type: string
              kubeAPIServer:
                nullable: true
                properties:
                  certificateSecret:
                    description: |-
                      A TLS Secret in the operator's namespace, to use in place of the tailnet's certificate.
                      It is reloaded every minute.
                    nullable: true
                    type: string
                  hostname:
                    description: The host's name. The default is the group's name.
                    nullable: true
                    pattern: ^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$
                    type: string
                  mode:
                    default: auth
                    description: >-
                      auth impersonates the caller's tailnet identity, and noauth passes on the
                      caller's own token.
                    enum:
                    - auth
                    - noauth
                    type: string
                type: object
              proxyClass:
                description: >-
                  The ProxyClass for the group's pods. The default is the Helm value
                  defaultProxyClass.
                nullable: true
                type: string
              publishAs:
                description: >-
                  Whether each host is a device, or a Tailscale Service that all replicas serve.
                  The default is Device.
                enum:
                - Device
                - Service
                - null
                nullable: true
                type: string
              replicas:
                default: 2
                description: >-
                  The number of proxy pods. At 0 the hosts stop. They keep their identities,
                  except a replica's own host.
                format: int32
                maximum: 100.0
                minimum: 0.0
                type: integer
              sharedHosts:
                description: >-
                  The hosts whose Tailscale Services other installations may serve too. A *
                  stands for any characters.
                items:
                  maxLength: 63
                  pattern: ^[a-zA-Z0-9*-]+$
                  type: string
                maxItems: 500
                type: array
              startPage:
                description: A page that lists the group's routes that the caller can open.
                nullable: true
                properties:
                  hostname:
                    description: The name of the page's host.
                    pattern: ^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$
                    type: string
                required:
                - hostname
                type: object
              strictBackends:
                description: |-
                  Whether allowExternalBackends also applies to an administrator's route to a Service in another namespace.
                  The default is true.
                nullable: true
                type: boolean
              tags:
                description: >-
                  The tags for hosts that do not set tags. The default is the Helm value
                  defaultTags.
                items:
                  pattern: ^tag:[a-zA-Z][a-zA-Z0-9-]*$
                  type: string
                type: array
              tenants:
                description: >-
                  Rules for the allowed namespaces. The first entry that selects a namespace
                  applies to it.
                items:
                  description: The names, tags and quotas of some namespaces.
                  properties:
                    domains:
                      description: |-
                        The DNS names that the namespaces may serve. They are written like hostnames.
                        The default is all names without a wildcard.
                      items:
                        maxLength: 300
                        pattern: ^([a-zA-Z0-9*.-]|\$\(namespace\))+$
                        type: string
                      maxItems: 100
                      nullable: true
                      type: array
                    hostnames:
                      description: |-
                        The host names that the namespaces may use. In a name, * matches any text, and $(namespace) is the namespace's
                        name. The default is all names.
                      items:
                        maxLength: 100
                        pattern: ^([a-zA-Z0-9*-]|\$\(namespace\))+$
                        type: string
                      maxItems: 100
                      nullable: true
                      type: array
                    maxHosts:
                      description: >-
                        The most hosts that each namespace may own in this group. Hosts in retention do
                        not count.
                      format: int32
                      maximum: 65535.0
                      minimum: 0.0
                      nullable: true
                      type: integer
                    maxRoutes:
                      description: The most routes that each namespace may have in this group.
                      format: int32
                      maximum: 65535.0
                      minimum: 0.0
                      nullable: true
                      type: integer
                    namespaceSelector:
                      description: >-
                        The namespaces that these rules apply to. An empty selector matches all
                        namespaces.
                      properties:
                        matchExpressions:
                          description: >-
                            matchExpressions is a list of label selector requirements. The requirements are
                            ANDed.
                          items:
                            description: >-
                              A label selector requirement is a selector that contains values, a key, and an
                              operator that relates the key and values.
                            properties:
                              key:
                                description: key is the label key that the selector applies to.
                                type: string
                              operator:
                                description: >-
                                  operator represents a key's relationship to a set of values. Valid operators
                                  are In, NotIn, Exists and DoesNotExist.
                                type: string
                              values:
                                description: >-
                                  values is an array of string values. If the operator is In or NotIn, the values
                                  array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                  array must be empty. This array is replaced during a strategic merge patch.
                                items:
                                  type: string
                                type: array
                            required:
                            - key
                            - operator
                            type: object
                          type: array
                        matchLabels:
                          additionalProperties:
                            type: string
                          description: >-
                            matchLabels is a map of {key,value} pairs. A single {key,value} in the
                            matchLabels map is equivalent to an element of matchExpressions, whose key field is
                            "key", the operator is "In", and the values array contains only "value". The
                            requirements are ANDed.
                          type: object
                      type: object
                    tags:
                      description: >-
                        The tags that the namespaces may ask for, besides the group's own tags. The
                        default is allowedTags.
                      items:
                        pattern: ^tag:[a-zA-Z][a-zA-Z0-9-]*$
                        type: string
                      nullable: true
                      type: array
                  required:
                  - namespaceSelector
                  type: object
                maxItems: 1000
                type: array
              tls:
                description: A certificate for the group's hosts, usually a wildcard.
                nullable: true
                properties:
                  secretName:
                    description: |-
                      A TLS Secret in the operator's namespace. Another namespace's route gets it only for the names under
                      domains that it owns, and for other names that start with its host's name.
                    maxLength: 170
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                required:
                - secretName
                type: object
              type:
                description: >-
                  ingress (from the tailnet to Services), egress (from pods to the tailnet) or
                  kube-apiserver.
                enum:
                - ingress
                - egress
                - kube-apiserver
                type: string
                x-kubernetes-validations:
                - message: type cannot change; make a new group
                  rule: self == oldSelf
              wireguardPorts:
                description: |-
                  UDP ports for WireGuard, one for each host. A ProxyClass with hostNetwork or staticEndpoints sets a default
                  range.
                nullable: true
                properties:
                  endPort:
                    description: The last port of the range. The default is port.
                    format: int32
                    maximum: 65535.0
                    minimum: 0.0
                    nullable: true
                    type: integer
                  port:
                    description: The first port.
                    format: int32
                    maximum: 65535.0
                    minimum: 1.0
                    type: integer
                required:
                - port
                type: object
                x-kubernetes-validations:
                - message: endPort must be at least port, and at most 999 above it
                  rule: "!has(self.endPort) || self.endPort >= self.port && self.endPort - self.port < 1000"
            required:
            - type
            type: object
            x-kubernetes-validations:
            - message: controlServer cannot be added or removed; make a new group
              rule: has(self.controlServer) == has(oldSelf.controlServer)
            - message: hostnamePrefix, a hyphen and the ordinal must fit in 63 characters
              rule: "!has(self.hostnamePrefix) || size(self.hostnamePrefix) <= (self.replicas > 10 ? 60 : 61)"
            - message: kubeAPIServer is only for a group of type kube-apiserver
              rule: "!has(self.kubeAPIServer) || self.type == 'kube-apiserver'"
            - message: tls is only for a group of type ingress
              rule: "!has(self.tls) || self.type == 'ingress'"
            - message: domains is only for a group of type ingress
              rule: "!has(self.domains) || self.type == 'ingress'"
            - message: startPage is only for a group of type ingress
              rule: "!has(self.startPage) || self.type == 'ingress'"
            - message: tenants is only for a group of type ingress or egress
              rule: "!has(self.tenants) || self.type != 'kube-apiserver'"
            - message: publishAs is only for a group of type ingress
              rule: "!has(self.publishAs) || self.type == 'ingress'"
            - message: publishAs cannot change; make a new group
              rule: >-
                (has(self.publishAs) && self.publishAs == 'Service') == (has(oldSelf.publishAs)
                && oldSelf.publishAs == 'Service')
            - message: "sharedHosts needs publishAs: Service"
              rule: "!has(self.sharedHosts) || has(self.publishAs) && self.publishAs == 'Service'"
          status:
            default:
              observedGeneration: -1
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
              devices:
                description: The group's devices.
                items:
                  properties:
                    hostname:
                      description: The device's full DNS name.
                      type: string
                    tailnetIPs:
                      default: []
                      description: Its addresses.
                      items:
                        type: string
                      type: array
                  required:
                  - hostname
                  type: object
                type: array
              egressRoutes:
                description: An egress group's port assignments.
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
              hostNetworkPort:
                description: The port for health checks and metrics, if the pods use hostNetwork.
                format: int32
                maximum: 65535.0
                minimum: 0.0
                nullable: true
                type: integer
              hosts:
                default: 0
                description: How many hosts the group has.
                format: int32
                minimum: 0.0
                type: integer
              namespace:
                default: ""
                description: The namespace of the installation that runs the group.
                type: string
              observedGeneration:
                description: The generation that this describes.
                format: int64
                nullable: true
                type: integer
              readyReplicas:
                default: 0
                description: How many pods are ready.
                format: int32
                type: integer
              replicas:
                default: 0
                description: How many pods exist.
                format: int32
                type: integer
              url:
                description: The URL of an API server group.
                nullable: true
                type: string
              wireguardPorts:
                description: The range that the hosts' WireGuard ports come from.
                nullable: true
                properties:
                  endPort:
                    description: The last port of the range. The default is port.
                    format: int32
                    maximum: 65535.0
                    minimum: 0.0
                    nullable: true
                    type: integer
                  port:
                    description: The first port.
                    format: int32
                    maximum: 65535.0
                    minimum: 1.0
                    type: integer
                required:
                - port
                type: object
            type: object
        required:
        - spec
        title: ProxyGroup
        type: object
        x-kubernetes-validations:
        - message: the name must be a DNS label of at most 43 characters
          rule: self.metadata.name.matches('^[a-z0-9-]{1,43}$')
    served: true
    storage: true
    subresources:
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
      status: {}
