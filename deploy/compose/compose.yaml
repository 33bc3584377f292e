# moeserve on a CPU, with Prometheus and Grafana. Add `-f gpu.yaml` for GPUs.
name: moeserve

services:
  moeserve:
    image: moeserve:0.1.0-cpu
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
      args:
        DEVICE: cpu
    command: ${MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct} ${FLAGS:-}
    environment: [HF_TOKEN, VLLM_API_KEY]
    ports:
      - ${LISTEN:-127.0.0.1}:8000:8000
      - ${LISTEN:-127.0.0.1}:50051:50051
    volumes:
      - models:/cache/models
      - kernels:/cache/kernels
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    stop_grace_period: 60s # --shutdown-timeout plus 15 s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: [127.0.0.1:9090:9090]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../chart/monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # as a viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/moeserve.json
    ports: [127.0.0.1:3000:3000]
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/moeserve.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/moeserve.yaml:ro
      - ../chart/monitoring/dashboard.json:/etc/grafana/dashboards/moeserve.json:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

volumes:
  models:
  kernels:
  prometheus:
  grafana:
