# Generated from src/crd by `tailport crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: connectors.tailport.dev
spec:
  group: tailport.dev
  names:
    categories:
    - tailport
    kind: Connector
    plural: connectors
    singular: connector
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.dnsName
      name: DNS name
      type: string
    - jsonPath: .status.approved
      name: Approved
      type: string
    - jsonPath: .spec.exitNode
      name: Exit node
      type: boolean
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
          A subnet router, an exit node or an app connector, which runs as a host of an
          ingress group.
        properties:
          spec:
            properties:
              appConnector:
                description: |-
                  Routes the domains that the tailnet's policy gives to the device's tags. It cannot be a subnet router or an exit
                  node too.
                nullable: true
                properties:
                  routes:
                    description: Prefixes to advertise before any is learnt.
                    items:
                      maxLength: 100
                      type: string
                    maxItems: 500
                    type: array
                type: object
              approveRoutes:
                description: |-
                  Whether the operator approves the routes through the API. If not, the tailnet's policy or an admin must.
                  The default is true.
                nullable: true
                type: boolean
              exitNode:
                description: >-
                  Whether clients may send their internet traffic through the host. The default
                  is false.
                nullable: true
                type: boolean
              hostname:
                description: The host's name. The default is the Connector's name, followed by -connector.
                nullable: true
                type: string
              proxyGroup:
                description: The ingress group that runs the host. The default is the group named default.
                nullable: true
                type: string
              subnetRouter:
                description: Forwards TCP and UDP from the tailnet to some networks.
                nullable: true
                properties:
                  advertiseRoutes:
                    description: IPv4, IPv6 and 4via6 prefixes.
                    items:
                      maxLength: 100
                      type: string
                    maxItems: 500
                    type: array
                  clusterServices:
                    description: |-
                      Whether to advertise the cluster's Service ranges too, and make Services' DNS names resolve on the tailnet.
                      The default is false.
                    nullable: true
                    type: boolean
                  includeExposed:
                    description: |-
                      Whether to route to the backends of HTTP routes, and of routes with an allow list. Clients can then get round
                      those lists, and forge identity headers. The default is false.
                    nullable: true
                    type: boolean
                type: object
              tags:
                description: The device's tags. The default is the group's tags.
                items:
                  type: string
                type: array
            type: object
          status:
            default:
              observedGeneration: -1
            nullable: true
            properties:
              addresses:
                description: Its tailnet addresses.
                items:
                  type: string
                type: array
              advertisedRoutes:
                description: The routes that the device offers.
                items:
                  type: string
                type: array
              approved:
                description: How many of the routes are approved, such as 2/3.
                type: string
              approvedRoutes:
                description: The routes that clients may use.
                items:
                  type: string
                type: array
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
              dnsName:
                description: The host's full name.
                nullable: true
                type: string
              learntRoutes:
                description: How many routes an app connector has learnt.
                format: int32
                minimum: 0.0
                nullable: true
                type: integer
              observedGeneration:
                description: The generation that this describes.
                format: int64
                nullable: true
                type: integer
              waitingRoutes:
                description: The routes that are not approved yet.
                items:
                  type: string
                type: array
            type: object
        required:
        - spec
        title: Connector
        type: object
    served: true
    storage: true
    subresources:
      status: {}
