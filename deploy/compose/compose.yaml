# An agent, a hub, Prometheus and Grafana on one GPU machine with NVIDIA's container toolkit.
# docs/deploy.md says how to make the .env file beside this one.
name: gpuwatch

x-gpuwatch: &gpuwatch
  build: ../..
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  hub:
    <<: *gpuwatch
    environment:
      GPUWATCH_TOKEN: ${GPUWATCH_TOKEN:?}
      GPUWATCH_READ_TOKEN: ${GPUWATCH_READ_TOKEN:?}
      GPUWATCH_INGEST_TOKEN: ${GPUWATCH_INGEST_TOKEN:?}
      GPUWATCH_SLACK_WEBHOOK: ${GPUWATCH_SLACK_WEBHOOK:-}
      GPUWATCH_EXTERNAL_URL: ${GPUWATCH_EXTERNAL_URL:-http://127.0.0.1:9481}
    ports: ["127.0.0.1:9481:9481"]
    volumes: ["hub:/var/lib/gpuwatch"]

  agent:
    <<: *gpuwatch
    command: [agent, --listen, "0.0.0.0:9480", --hub, "http://hub:9481"]
    user: "0:0"
    pid: host
    uts: host  # for the node's name
    cgroup: host
    # To write to its volume, to read other users' environments, and to read Xids from the kernel's log.
    cap_add: [DAC_OVERRIDE, SYS_PTRACE, SYSLOG]
    devices: ["/dev/kmsg:/dev/kmsg:r"]
    # Docker's AppArmor profile refuses the environments of the host's processes, whatever the capabilities.
    security_opt: ["no-new-privileges:true", "apparmor=unconfined"]
    environment:
      GPUWATCH_READ_TOKEN: ${GPUWATCH_READ_TOKEN:?}
      GPUWATCH_INGEST_TOKEN: ${GPUWATCH_INGEST_TOKEN:?}
      GPUWATCH_AGENT_ADVERTISE: agent:9480
    volumes:
      - agent:/var/lib/gpuwatch
      - /etc/passwd:/etc/passwd:ro
      - /etc/group:/etc/group:ro
      - /run/lock:/run/lock:ro  # the leases of `gpuwatch run`
      - /var/lib/docker/containers:/var/lib/docker/containers:ro  # containers' names, GPUs and logs
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, utility]}

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    secrets: [gpuwatch-read-token]
    volumes:
      - ../prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?}
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

secrets:
  gpuwatch-read-token:
    environment: GPUWATCH_READ_TOKEN

volumes:
  agent:
  hub:
  prometheus:
  grafana:
