# Generated from src/crd by `tailport crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: peerrelays.tailport.dev
spec:
  group: tailport.dev
  names:
    categories:
    - tailport
    kind: PeerRelay
    plural: peerrelays
    singular: peerrelay
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.endpoints[*].address
      name: Endpoints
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
          Relays traffic between devices that have no direct path. Each replica is a host
          of an ingress group.
        properties:
          spec:
            properties:
              aws:
                description: For the AWS Load Balancer Controller.
                nullable: true
                properties:
                  elasticIPs:
                    description: >-
                      One for each replica, in their order. The group's pods must run in the subnets'
                      zone.
                    items:
                      properties:
                        allocationID:
                          description: The Elastic IP, such as eipalloc-0123abcd.
                          type: string
                        subnetID:
                          description: A public subnet, such as subnet-0123abcd.
                          type: string
                      required:
                      - allocationID
                      - subnetID
                      type: object
                    type: array
                required:
                - elasticIPs
                type: object
              hostnamePrefix:
                description: >-
                  Each host's name is this, a dash and its number. The default is the PeerRelay's
                  name.
                nullable: true
                type: string
              proxyGroup:
                description: The ingress group that runs the hosts. The default is the group named default.
                nullable: true
                type: string
              replicas:
                description: How many hosts relay. The default is 1.
                format: int32
                maximum: 20.0
                minimum: 0.0
                nullable: true
                type: integer
              service:
                description: >-
                  Each host's load balancer. In a group with static endpoints, there is one only
                  if this is set.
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
              staticEndpoints:
                description: >-
                  More addresses and ports at which clients reach the relay, such as the outside
                  of a NAT.
                items:
                  maxLength: 100
                  type: string
                maxItems: 20
                type: array
              tags:
                description: The devices' tags. The default is the group's tags.
                items:
                  type: string
                type: array
            type: object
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
              endpoints:
                description: Where the relays tell clients to send.
                items:
                  properties:
                    address:
                      description: An IP address.
                      type: string
                    port:
                      description: A UDP port.
                      format: int32
                      maximum: 65535.0
                      minimum: 0.0
                      type: integer
                    replica:
                      description: The host's number.
                      format: int32
                      maximum: 255.0
                      minimum: 0.0
                      type: integer
                  required:
                  - address
                  - port
                  - replica
                  type: object
                type: array
              observedGeneration:
                description: The generation that this describes.
                format: int64
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: PeerRelay
        type: object
    served: true
    storage: true
    subresources:
      status: {}
