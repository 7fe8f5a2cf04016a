# For `promtool test rules`. Each alert must fire on its own trouble, and none on a healthy installation.
rule_files: [../deploy/chart/monitoring/alerts.yaml]
tests:
  - name: healthy
    interval: 1m
    input_series:
      - {series: 'tailport_leader{pod="a"}', values: 1+0x90}
      - {series: 'tailport_leader{pod="b"}', values: 0+0x90}
      - {series: 'tailport_host_ready{host="db", owner="data"}', values: 1+0x87 0 0 0}
      - {series: 'tailport_host_up{host="web"}', values: 1+0x90}
      - {series: 'tailport_api_calls_total{api="control", outcome="ok"}', values: 0+4x90}
      - {series: 'tailport_api_calls_total{api="control", outcome="refused"}', values: 0+1x90}
      - {series: 'tailport_api_calls_total{api="kubernetes", outcome="stale"}', values: 0+90x90}
      - {series: 'tailport_keys_delayed_total{group="default"}', values: 5+0x90}
      - {series: 'tailport_connections_total{host="db", port="5432", backend="data/db:5432"}', values: 0+100x90}
      - {series: 'tailport_failed_dials_total{host="db", port="5432", backend="data/db:5432"}', values: 0+1x90}
      - {series: 'tailport_peers{host="db", path="direct"}', values: 2+0x90}
      - {series: 'tailport_certificate_expiry_timestamp_seconds{host="web", certificate="tailnet"}', values: 2600000+0x90}
      - {series: 'tailport_http_requests_total{host="web", backend="a/web:80", status="4xx"}', values: 0+100x90}
      - {series: 'tailport_http_requests_total{host="web", backend="a/web:80", status="5xx"}', values: 0+2x90}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 90m, exp_samples: []}
  - name: broken
    interval: 1m
    input_series:
      - {series: 'tailport_leader{pod="a"}', values: 0+0x90}
      - {series: 'tailport_host_ready{host="db", owner="data", namespace="tailport"}', values: 0+0x90}
      - {series: 'tailport_host_up{host="web"}', values: 1+0x90}
      - {series: 'tailport_namespace_problems{owner="data", namespace="tailport"}', values: 1+0x90}
      - {series: 'tailport_api_calls_total{api="control", outcome="refused"}', values: 0+2x90}
      - {series: 'tailport_keys_delayed_total{group="default"}', values: 0+1x90}
      - {series: 'tailport_connections_total{host="db", port="5432", backend="data/db:5432"}', values: 0+10x90}
      - {series: 'tailport_failed_dials_total{host="db", port="5432", backend="data/db:5432"}', values: 0+5x90}
      - {series: 'tailport_peers{host="db", path="relayed"}', values: 1+0x90}
      - {series: 'tailport_certificate_expiry_timestamp_seconds{host="web", certificate="tailnet"}', values: 500000+0x90}
      - {series: 'tailport_http_requests_total{host="web", backend="a/web:80", status="2xx"}', values: 0+10x90}
      - {series: 'tailport_http_requests_total{host="web", backend="a/web:80", status="5xx"}', values: 0+2x90}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="TailportNoLeader"}', value: 1}
          - {labels: '{alertname="TailportHostsNotReady"}', value: 1}
          - {labels: '{alertname="TailportRouteProblems"}', value: 1}
          - {labels: '{alertname="TailportControlServerFailing"}', value: 1}
          - {labels: '{alertname="TailportKeysDelayed"}', value: 1}
          - {labels: '{alertname="TailportBackendFailing"}', value: 1}
          - {labels: '{alertname="TailportPeersRelayed"}', value: 1}
          - {labels: '{alertname="TailportCertificateExpiring"}', value: 1}
          - {labels: '{alertname="TailportHTTPErrors"}', value: 1}
    alert_rule_test:
      - alertname: TailportBackendFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: data, host: db, port: "5432", backend: "data/db:5432"}
            exp_annotations: {summary: "Connections to db:5432 do not reach data/db:5432."}
