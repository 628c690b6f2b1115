global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: spillgate
    static_configs:
      - targets: ["spillgate:8000"] # the service in compose.yaml
