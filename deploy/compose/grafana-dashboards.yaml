apiVersion: 1
providers:
  - name: moeserve
    type: file
    options:
      path: /etc/grafana/dashboards
