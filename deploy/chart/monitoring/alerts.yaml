groups:
  - name: tailport
    rules:
      # Alerts about a team's hosts have its namespace, by which Alertmanager can route them.
      - record: tailport:host_namespace
        expr: |
          group by (host, namespace) (label_replace(tailport_host_ready, "namespace", "$1", "owner", "(.*)"))
            or on (host) group by (host) (tailport_host_up)
      - alert: TailportNoLeader
        expr: absent(tailport_leader == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No operator is the leader. Hosts keep serving, but edits and new keys wait.
      - alert: TailportHostsNotReady
        expr: count by (namespace) (max by (host, namespace) (label_replace(tailport_host_ready, "namespace", "$1", "owner", "(.*)")) == 0)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Hosts of {{ $labels.namespace }} that do not serve: {{ $value }}. Run tailport doctor."
      - alert: TailportRouteProblems
        expr: max by (namespace) (label_replace(tailport_namespace_problems, "namespace", "$1", "owner", "(.*)")) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Entries with a problem: {{ $value }}. Run tailport status -n {{ $labels.namespace }}."
      - alert: TailportControlServerFailing
        expr: |
          sum(rate(tailport_api_calls_total{api="control", outcome!="ok"}[10m]))
            / sum(rate(tailport_api_calls_total{api="control"}[10m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Most calls to the control server fail. Check the credentials with tailport doctor.
      - alert: TailportKeysDelayed
        expr: sum by (group) (increase(tailport_keys_delayed_total[15m])) > 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Hosts of group {{ $labels.group }} keep needing new keys.
      - alert: TailportBackendFailing
        expr: |
          (sum by (host, port, backend) (rate(tailport_failed_dials_total[5m]))
            / sum by (host, port, backend) (rate(tailport_connections_total[5m])) > 0.1)
            * on (host) group_left (namespace) tailport:host_namespace
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Connections to {{ $labels.host }}:{{ $labels.port }} do not reach {{ $labels.backend }}.
      - alert: TailportPeersRelayed
        expr: sum by (host) (tailport_peers{path="relayed"}) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Clients reach {{ $labels.host }} through a relay, which is slow.
      - alert: TailportCertificateExpiring
        expr: |
          (min by (host, certificate) (tailport_certificate_expiry_timestamp_seconds) - time() < 7 * 86400)
            * on (host) group_left (namespace) tailport:host_namespace
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The certificate {{ $labels.certificate }} of {{ $labels.host }} expires within a week.
      - alert: TailportHTTPErrors
        expr: |
          (sum by (host, backend) (rate(tailport_http_requests_total{status="5xx"}[5m]))
            / sum by (host, backend) (rate(tailport_http_requests_total[5m])) > 0.1)
            * on (host) group_left (namespace) tailport:host_namespace
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of the requests to {{ $labels.backend }} on {{ $labels.host }} fail.
