# Scrapes a hub, and the agents that it lists. Put in the address of the hub, and the file that holds the read token.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - gpuwatch.rules.yml

scrape_configs:
  - job_name: gpuwatch
    authorization:
      credentials_file: /run/secrets/gpuwatch-read-token
    static_configs:
      - targets: ["hub:9481"]
    http_sd_configs:
      - url: http://hub:9481/api/v1/prometheus/targets
        refresh_interval: 15s
        authorization:
          type: Bearer  # older releases of Prometheus, such as 2.46, have no default for it here
          credentials_file: /run/secrets/gpuwatch-read-token
