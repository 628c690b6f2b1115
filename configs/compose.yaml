# docker compose -f configs/compose.yaml up
# The API is then on port 8000 and the board on port 3000, both on loopback only.
name: spillgate

services:
  spillgate:
    build:
      context: ..
      target: cpu # for a GPU: `target: cuda`, `gpus: all`, and one-gpu.yaml below
    command: ["--config", "/etc/spillgate/laptop.yaml"]
    environment: [HF_TOKEN, VLLM_API_KEY]
    ports: ["127.0.0.1:8000:8000"]
    volumes:
      - ./serve:/etc/spillgate:ro
      - cache:/cache
    stop_grace_period: 65s # 30 s to drain, and 30 s to flush the disk tier
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus:/etc/prometheus:ro

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # as a viewer
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/boards/spillgate.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/spillgate.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/spillgate.yml:ro
      - ./grafana/spillgate.json:/etc/grafana/boards/spillgate.json:ro

volumes:
  cache:
