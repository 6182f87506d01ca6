# Scrapes a hub on this machine that has no read token, and the agents that it lists. prometheus.yml is for a cluster.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - gpuwatch.rules.yml

scrape_configs:
  - job_name: gpuwatch
    static_configs:
      - targets: ["127.0.0.1:9481"]
    http_sd_configs:
      - url: http://127.0.0.1:9481/api/v1/prometheus/targets
        refresh_interval: 15s
