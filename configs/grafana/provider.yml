apiVersion: 1
providers:
  - name: Spillgate
    options:
      path: /etc/grafana/boards
